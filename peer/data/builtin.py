"""Real data that needs no download: the source of Python's standard library."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from potluck.peer.config.bundled import BUILTIN
from potluck.peer.errors import UsageError

STDLIB, DOCSTRINGS = f"{BUILTIN}python-stdlib", f"{BUILTIN}python-docstrings"
_MOST_CODE = 600  # characters


def stdlib_files() -> list[Path]:
    # Only Python's own modules: a manifest can ask for this text, and must not reach anything of the user's with it.
    root = Path(sysconfig.get_path("stdlib"))
    files = [path for name in sorted(sys.stdlib_module_names) if (path := root / f"{name}.py").is_file()]
    if not files:
        raise UsageError(f"dataset: this Python has no source files in {root}")
    return files


def docstring_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """For each documented definition: its code as a prompt, its summary as the completion, and its kind as a label."""
    module = ast.parse(path.read_bytes())
    methods = [member for node in module.body if isinstance(node, ast.ClassDef) for member in node.body]
    for node, top_level in [*((node, True) for node in module.body), *((node, False) for node in methods)]:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and (docstring := ast.get_docstring(node)):
            summary = " ".join(docstring.split("\n\n")[0].split())
            kind = "class" if isinstance(node, ast.ClassDef) else "function" if top_level else "method"
            node.body = node.body[1:] or [ast.Pass()]
            prompt = f"Summarise this Python {kind}.\n\n{ast.unparse(node)[:_MOST_CODE]}"
            yield f"line {node.lineno}", {"prompt": prompt, "completion": summary, "text": summary, "label": kind}

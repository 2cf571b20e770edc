"""Imports go one way, and the tests are found by their folders and markers."""

import ast
import re

import potluck
from potluck.peer.tasks.registry import BUILT_IN
from potluck.peer.tasks.settings import PLAIN_TASKS

from support import ROOT

PEER = ROOT / "peer"
LAYERS = ["errors", "startup", "hub_kernels", "config", "protocol", "compression", "storage", "telemetry", "checkpoint"]
LAYERS += ["auth", "network", "admin", "runtime", "optim", "data", "tasks", "devices", "models", "training"]
CORE = ["peer/**/*.py", "aux/**/*.py", "potluck/*.py", "potluck/cli/*.py"]


def files(*patterns):
    return [path for pattern in patterns for path in ROOT.glob(pattern)]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_go_one_way():
    for path in PEER.glob("*/**/*.py"):
        layer = path.relative_to(PEER).parts[0]
        for parts in (module.split(".") for module in imports_of(path)):
            assert parts[0] != "hivemind" or layer == "network", path
            if parts[0] == "potluck":
                assert parts[1] == "peer", path
                assert LAYERS.index(parts[2]) <= LAYERS.index(layer), path


def test_the_protocol_has_no_io_and_no_clock():
    pure = {"base58", "base64", "bisect", "collections", "contextlib", "cryptography", "dataclasses", "functools"}
    pure |= {"hashlib", "itertools", "math", "msgspec", "random", "re", "statistics", "struct", "typing"}
    pure |= {"heapq", "operator", "zlib"}
    for path in PEER.glob("protocol/**/*.py"):
        for module in imports_of(path):
            assert module.split(".")[0] in pure or re.match(r"potluck\.peer\.(protocol|errors|config)\b", module), path
        for node in ast.walk(ast.parse(path.read_text())):
            assert not isinstance(node, ast.AsyncFunctionDef), path
            assert not (isinstance(node, ast.Name) and node.id in ("open", "print", "input", "__import__")), path
            if isinstance(node, ast.Import):  # only a seeded Random
                assert "random" not in [alias.name for alias in node.names], path


def test_recipes_use_only_the_public_interface_and_the_core_knows_none_of_them():
    for path in ROOT.glob("recipes/*/*.py"):
        allowed = rf"potluck\.(({'|'.join(potluck.__all__)})$|(tasks|commands|recipes\.{path.parent.name})\b)"
        assert all(re.match(allowed, name) for name in imports_of(path) if name.startswith("potluck.")), path
    for path in files(*CORE):
        assert not re.search(r"\bglen\b|codeparrot|compressor|potluck\.recipes", path.read_text(), re.I), path
    assert set(PLAIN_TASKS) == set(BUILT_IN)


def test_the_product_never_imports_the_test_harness():
    for path in files(*CORE, "recipes/**/*.py"):
        assert not [name for name in imports_of(path) if name.startswith("potluck.testing")], path


def test_the_harness_needs_neither_pytest_nor_the_tests():
    for path in ROOT.glob("potluck/testing/**/*.py"):
        assert not {module.split(".")[0] for module in imports_of(path)} & {"pytest", "hypothesis", "support"}, path


def test_no_test_file_imports_another():
    for path in files("tests/**/*.py", "benchmarks/**/*.py"):
        assert not [name for name in imports_of(path) if re.search(r"(^|\.)test_", name)], path


def test_each_test_file_is_in_a_folder_for_its_kind():
    kinds = {path.relative_to(ROOT / "tests").parts[0] for path in ROOT.glob("tests/**/test_*.py")}
    assert kinds == {"unit", "protocol", "simulation", "integration"}


def test_the_tests_that_are_marked_as_swarms_are_the_integration_tests():
    for path in ROOT.glob("tests/**/test_*.py"):
        assert bool(re.search(r"mark\.swarm\b", path.read_text())) == path.is_relative_to(ROOT / "tests/integration"), (
            path
        )


def test_the_makefile_names_no_test_file():
    assert not re.search(r"test_\w|test_\*|PYTHONPATH", (ROOT / "Makefile").read_text())


def test_every_package_and_every_long_class_says_what_it_is_for():
    missing = []
    for path in files(*CORE, "recipes/**/*.py", "potluck/testing/**/*.py"):
        name, module = path.relative_to(ROOT), ast.parse(path.read_text())
        if path.name == "__init__.py" and not ast.get_docstring(module):
            missing.append(str(name))
        for node in ast.walk(module):
            if isinstance(node, ast.ClassDef) and node.end_lineno - node.lineno >= 40 and not ast.get_docstring(node):
                missing.append(f"{name}: {node.name}")
    assert not missing, "\n".join(missing)

"""Writes the sources of Debian's python3.11-doc to the file given, one row each, so that whole files are held out."""

import json
import sys
from pathlib import Path

SOURCES = Path("/usr/share/doc/python3.11/html/_sources")

if __name__ == "__main__":
    if not (paths := sorted(SOURCES.rglob("*.txt"))):
        sys.exit("This needs Python's documentation: apt-get install python3.11-doc")
    rows = (json.dumps({"text": path.read_text("utf-8")}) + "\n" for path in paths)
    Path(sys.argv[1]).write_text("".join(rows))
    print(f"{len(paths)} documents")

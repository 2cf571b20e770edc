"""Opens what the last release stored in tests/released."""

import json
import shutil
import tarfile

from support import ROOT

RELEASED = ROOT / "tests/released"
STORED = RELEASED / "81e965c"


def unpack(swarm, name):
    """Puts a case where the swarm's peers run, and returns what the release made of it."""
    shutil.copytree(STORED / "inputs", swarm.root / "inputs")
    if (STORED / name).is_dir():
        shutil.copytree(STORED / name, swarm.root, dirs_exist_ok=True)
    else:
        with tarfile.open(STORED / f"{name}.tar.xz") as archive:
            archive.extractall(swarm.root, filter="data")
    return json.loads((swarm.root / "expected.json").read_text())

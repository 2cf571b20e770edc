"""Gives the stand-in accelerator to every Python process that has this on PYTHONPATH, except a network process."""

import os
import runpy
import sys
from pathlib import Path

if "potluck.peer.network.process" not in sys.orig_argv:
    import stand_in

    stand_in.install()

# Python imports only the first sitecustomize on its path.
_faults = Path(__file__).parent.with_name("faults")
if str(_faults) in os.environ["PYTHONPATH"].split(os.pathsep):
    runpy.run_path(str(_faults / "sitecustomize.py"))

"""Gives the stand-in accelerator to the process that runs this file."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent))
importlib.import_module("stand_in").install()

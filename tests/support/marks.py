"""Marks for tests that are slow, or need more than Python and a CPU."""

import os
import shutil

import pytest

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def needs(*programs, root=False):
    missing = [program for program in programs if not shutil.which(program)] + ["root"] * (root and os.geteuid() > 0)
    skip = bool(missing) and not os.environ.get("POTLUCK_TEST_EVERYTHING")
    return pytest.mark.skipif(skip, reason=f"needs {', '.join(missing)}")


def slow(*cases):
    return [pytest.param(*case, marks=pytest.mark.slow) for case in cases]

"""Keeps transformers from fetching and running kernels from the Hub, which it does by default.

USE_HUB_KERNELS covers only some of the ways in. A config's attention implementation gets past it, and so do RWKV, YOSO,
MRA and the quantizers, which a run picks by its model's type. All go through the package `kernels`, which transformers
can do without. This changes the whole process, so only Potluck's own processes call it, and never the library.
"""

import os
import sys


def configure(*, allowed: bool) -> None:
    """Call it before transformers is imported, which looks for the package only once."""
    os.environ["USE_HUB_KERNELS"] = str(int(allowed))
    if not allowed:
        sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # Python's way to say that there is none
    elif sys.modules.get("kernels") is None:
        sys.modules.pop("kernels", None)

"""Python runs this when it starts with this folder on PYTHONPATH, so nothing else belongs in the folder."""

import sys

from potluck.testing.startup import in_main_process, in_network_process

if "potluck.peer.network.process" in sys.orig_argv:
    in_network_process()
else:
    in_main_process()

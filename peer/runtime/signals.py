"""Ctrl-C and SIGTERM, for the commands."""

import os
import signal
import threading
import time
import traceback
from types import FrameType

PARENT_VARIABLE = "POTLUCK_PARENT_PID"  # set by `potluck local`, whose peers must not outlive it


class Stop:
    """Turns both signals into KeyboardInterrupt, which ends any wait, until the peer is already leaving."""

    def __init__(self) -> None:
        self.requested = False  # Python swallows an interrupt that lands in a finalizer, so loops check this too
        self._leaving = self._may_interrupt = self._cut_import = False
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # under nohup it is ignored, and stays so
            signal.signal(signal.SIGHUP, self._on_signal)
        if parent := os.environ.pop(PARENT_VARIABLE, None):
            threading.Thread(target=_stop_after, args=(int(parent),), daemon=True).start()

    def hold_off(self) -> None:
        self._leaving = True

    def allow_ctrl_c(self) -> None:
        """The state is safe, so Ctrl-C may cut short what is left. SIGTERM may not: `potluck local` sends it to all."""
        self._may_interrupt = True

    @property
    def explains_any_error(self) -> bool:
        """A library that is interrupted while it is being imported can raise anything. Leaving must still succeed."""
        return self._cut_import and not self._leaving

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if not self._leaving or (self._may_interrupt and number == signal.SIGINT):
            self._cut_import |= any(
                "importlib._bootstrap" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)
            )
            raise KeyboardInterrupt


def _stop_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os.kill(os.getpid(), signal.SIGTERM)

"""Makes a signal to stop unwind the program, as Ctrl-C does, so that it ends what it started."""

import os
import signal
from types import FrameType

_HELD = {signal.SIGTERM, signal.SIGINT}
received: list[int] = []


def _interrupt(number: int, frame: FrameType | None) -> None:
    received.append(number)
    raise KeyboardInterrupt


def interrupt_on_stop() -> None:
    for number in (*_HELD, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _interrupt)


def hold() -> None:
    """Before an exec, which keeps the mask and loses the handlers."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)


def exit_on_stop() -> None:
    """After that exec, while the program has started nothing that it would have to end."""
    for number in _HELD & signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        signal.signal(number, lambda number, frame: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)

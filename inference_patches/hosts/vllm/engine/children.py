"""Ends the engine and the workers with their parent.

vLLM's own watch begins only once they have loaded, so a server that is stopped early leaves them
behind, with the cards' memory. Until it watches from their start.
"""

import ctypes
import os
import signal
import threading
from multiprocessing import spawn, util
from typing import Any

from inference_patches.hosts.vllm import patching

_SET_PARENT_DEATH_SIGNAL = 1  # of prctl


def _is_the_main_thread() -> bool:
    """Linux sends the signal when the thread that started the child ends."""
    return threading.current_thread() is threading.main_thread()


def _spawning(command_line: Any, **options: Any) -> list[str]:
    """Before the child's imports, which take longer than its parent needs to stop."""
    words: list[str] = command_line(**options)
    if _is_the_main_thread() and "-c" in words:
        at = words.index("-c") + 1
        words[at] = (
            f"import ctypes, os; ctypes.CDLL(None).prctl({_SET_PARENT_DEATH_SIGNAL}, "
            f"{signal.SIGKILL:d}); os.getppid() == {os.getpid()} or os._exit(1); {words[at]}"
        )
    return words


class _Forks:
    def __init__(self) -> None:
        self._is_bound = False
        os.register_at_fork(before=self._look)
        util.register_after_fork(self, _Forks._bind)

    def _look(self) -> None:
        self._is_bound = _is_the_main_thread()

    def _bind(self) -> None:
        if self._is_bound:
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def end_with_their_parent() -> None:
    patching.wrap(spawn, "get_command_line")(_spawning)
    _Forks()  # which its first hook keeps alive

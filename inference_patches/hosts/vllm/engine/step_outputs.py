"""A step's output may still be on its way from the GPU when the worker returns it."""

from collections.abc import Callable
from typing import Any

from vllm.v1.outputs import AsyncModelRunnerOutput


class _Checked(AsyncModelRunnerOutput):
    def __init__(self, output: Any, check: Callable[[Any], None]) -> None:
        self._output, self._check = output, check

    def get_output(self) -> Any:
        self._check(output := self._output.get_output())
        return output

    def get_kv_connector_output(self) -> Any:
        return self._output.get_kv_connector_output()


def checked(output: Any, check: Callable[[Any], None]) -> Any:
    """Has `check` see the output once it has arrived, and before it leaves the worker."""
    if isinstance(output, AsyncModelRunnerOutput):
        return _Checked(output, check)
    check(output)
    return output

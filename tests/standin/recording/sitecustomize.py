"""With this folder on PYTHONPATH, every process notes in $TORCH_RECORD what it asks of torch.

It needs Python 3.12. `summarize.py` turns the notes into tests/hosts/torch_calls.txt.
"""

import os
import sys

WATCHED = "/vllm/", "/inference_patches/"
notes = open(f"{os.environ['TORCH_RECORD']}/{os.getpid()}", "a", buffering=1)  # noqa: SIM115
events, tool = sys.monitoring.events, sys.monitoring.COVERAGE_ID


def on_line(code, line):
    if any(folder in code.co_filename for folder in WATCHED):
        print("line", code.co_filename, line, sep="\t", file=notes)
    return sys.monitoring.DISABLE


def on_call(code, offset, callee, first_argument):
    """For methods, whose owner the source does not show."""
    if any(folder in code.co_filename for folder in WATCHED):
        callee = getattr(callee, "__func__", callee)
        owner = getattr(callee, "__objclass__", callee)
        module, name = getattr(owner, "__module__", None), getattr(callee, "__qualname__", None)
        if isinstance(name, str) and "." in name and str(module).startswith("torch"):
            _, line, _, column = list(code.co_positions())[offset // 2]
            print("call", code.co_filename, line, column, f"{module}.{name}", sep="\t", file=notes)
    return sys.monitoring.DISABLE


def on_start(code, offset):
    if code.co_name == "load_model" and "/vllm/" in code.co_filename:
        import operator_recorder

        operator_recorder.start(notes)
    return sys.monitoring.DISABLE


sys.monitoring.use_tool_id(tool, "torch record")
for event, callback in {
    events.LINE: on_line,
    events.CALL: on_call,
    events.PY_START: on_start,
}.items():
    sys.monitoring.register_callback(tool, event, callback)
sys.monitoring.set_events(tool, events.LINE | events.CALL | events.PY_START)

"""All that GPU servers of vLLM 0.35.0 asked of torch 2.11 exists in the torch that users get."""

import inspect
import os
import pkgutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support import newer_host, served

RECORD = Path(__file__).with_name("torch_calls.txt")


def lacking_keywords(callee, keywords):
    try:
        parameters = inspect.signature(callee).parameters
    except (TypeError, ValueError):  # compiled: its operator's line holds the arguments
        return set()
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return set() if takes_any else set(keywords) - parameters.keys()


def lacking(line):
    """What this torch lacks of one line of the record."""
    kind, name, *arguments = line.split()
    try:
        found = pkgutil.resolve_name(name if kind == "name" else f"torch.ops.{name}")
    except (AttributeError, ImportError):
        return {name}
    if kind == "name":
        return lacking_keywords(found, arguments)
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(found.name(), kind)
    lacks = set(arguments) - {argument.name for argument in found._schema.arguments}
    return lacks if has_kernel else lacks | {kind}


@pytest.mark.parametrize(
    ("line", "lacks"),
    [
        ("CUDA aten.mm.dtype mat2 out_dtype self", set()),
        ("CUDA aten.mm.no_such_overload", {"aten.mm.no_such_overload"}),
        ("CUDA aten.mm.default out_dtype", {"out_dtype"}),
        ("CPU aten._efficient_attention_forward.default", {"CPU"}),
        ("name torch.cuda.no_such_name", {"torch.cuda.no_such_name"}),
        ("name torch.cuda.synchronize device later", {"later"}),
    ],
)
def test_each_kind_of_gap_is_found(line, lacks):
    assert lacking(line) == lacks


@newer_host.NEEDED
def test_this_torch_has_every_recorded_name_keyword_overload_and_kernel():
    """In that release's environment, which fills some names in."""
    result = subprocess.run(
        [newer_host.PYTHON, "-m", "tests.hosts.test_torch_calls"],
        cwd=RECORD.parents[2],
        env=os.environ | served.NO_GPU,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


if __name__ == "__main__":
    lines = [line for line in RECORD.read_text().splitlines() if not line.startswith("#")]
    assert {line.split()[0] for line in lines} == {"name", "CPU", "CUDA"}
    for line in lines:
        if lacks := lacking(line):
            print(line, "lacks", lacks)

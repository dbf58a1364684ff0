"""The all-reduce of two addends, such as a shared and a routed expert's output.

out = round(sum over the ranks of round(a + b)), summed in FP32 in rank order.
"""

from collections.abc import Sequence

import torch

from inference_patches.runtime import devices, native
from inference_patches.runtime.ranks.peer_channel import CELLS, PeerChannel

_UNIT = native.limit("unit_values")


def prepare(device: torch.device) -> None:
    devices.load("sum2", device)


def refusal(a: torch.Tensor, b: torch.Tensor) -> str | None:
    """Depends on nothing in which ranks can differ, so they all choose alike."""
    if a.dtype not in (torch.float16, torch.bfloat16):
        return f"a is {a.dtype}, not float16 or bfloat16"
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return "a and b differ in shape, dtype or device"
    if a.numel() % _UNIT or not 0 < a.numel() <= CELLS * _UNIT:
        return f"{a.numel()} values are not a multiple of {_UNIT} up to {CELLS * _UNIT}"
    return None


def reference(addends: Sequence[Sequence[torch.Tensor]]) -> torch.Tensor:
    """From every rank's a and b."""
    first, *others = (a + b for a, b in addends)
    return sum(others, start=first.float()).to(first.dtype)


def sum2_into(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor, channel: PeerChannel) -> None:
    if reason := refusal(a, b):
        raise ValueError(f"sum2: {reason}")
    units = (tensor.view(-1, _UNIT) for tensor in (devices.aligned(a), devices.aligned(b), out))
    devices.launch("sum2", a.device, *units, channel.memory)

"""The all-reduce of a decoder's blocks, alone or with the stream's norm in the same launch.

total = round(sum over the ranks of x), summed in FP32 in rank order. On two NVLink pairs,
total = round(round(one pair's sum) + round(the other's)).
"""

from collections.abc import Sequence

import torch

from inference_patches.formats.packed import GROUP
from inference_patches.ops import fused_add_rms_norm
from inference_patches.ops.fused_add_rms_norm import MAX_WIDTH, Norm, Normed
from inference_patches.runtime import devices
from inference_patches.runtime.ranks.peer_channel import PeerChannel
from inference_patches.runtime.ranks.topology import Pair


def prepare(device: torch.device) -> None:
    devices.load("all_reduce", device)
    fused_add_rms_norm.prepare(device)


def refusal(x: torch.Tensor) -> str | None:
    """Depends on nothing in which ranks can differ, so they all choose alike."""
    if x.dtype != torch.float16:
        return f"x is {x.dtype}, not float16"
    if x.ndim != 2 or not x.numel() or x.shape[1] % GROUP or x.shape[1] > MAX_WIDTH:
        return f"x is not rows of a multiple of {GROUP} values, up to {MAX_WIDTH}"
    return None


def reference(addends: Sequence[torch.Tensor], pairs: Sequence[Pair] = ()) -> torch.Tensor:
    """From every rank's x."""
    if pairs:
        addends = [reference([addends[rank] for rank in pair]) for pair in pairs]
    return sum(addends[1:], start=addends[0].float()).half()


def _launch(out: torch.Tensor, x: torch.Tensor, norm: object, channel: PeerChannel) -> None:
    if reason := refusal(x):
        raise ValueError(f"all_reduce: {reason}")
    devices.launch(
        "all_reduce", x.device, devices.aligned(x), norm, out, channel.memory, channel.partners
    )


def reduce_into(out: torch.Tensor, x: torch.Tensor, channel: PeerChannel) -> None:
    _launch(out, x, None, channel)


def reduce_and_norm_into(out: Normed, x: torch.Tensor, norm: Norm, channel: PeerChannel) -> None:
    """With the bits of `reduce_into`, followed by the stream's norm."""
    _launch(out.values, x, fused_add_rms_norm.native_norm(x, norm, out.sum), channel)

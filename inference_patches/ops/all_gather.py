"""The ranks' tensors joined along a dimension, bit for bit, in one launch on the peer channel."""

import torch

from inference_patches.runtime import devices
from inference_patches.runtime.ranks.peer_channel import PeerChannel

_WORD_BYTES = 4


def prepare(device: torch.device) -> None:
    devices.load("all_gather", device)


def refusal(x: torch.Tensor, dim: int) -> str | None:
    """Depends on nothing in which ranks can differ, so they all choose alike."""
    if not x.numel() or x.shape[dim:].numel() * x.element_size() % _WORD_BYTES:
        return f"x does not hold whole words of {_WORD_BYTES} bytes from dimension {dim} on"
    return None


def allocate(x: torch.Tensor, dim: int, ranks: int) -> torch.Tensor:
    shape = list(x.shape)
    shape[dim] *= ranks
    return x.new_empty(shape)


def gather_into(out: torch.Tensor, x: torch.Tensor, dim: int, channel: PeerChannel) -> None:
    if reason := refusal(x, dim):
        raise ValueError(f"all_gather: {reason}")
    rows = x.shape[:dim].numel()
    own, joined = (tensor.view(-1).view(torch.int32) for tensor in (devices.aligned(x), out))
    devices.launch(
        "all_gather",
        x.device,
        own.view(rows, -1),
        joined.view(rows, channel.ranks, -1),
        channel.memory,
    )

"""Top-k and then top-p: logits below each row's cut become -inf. Those that tie with it stay."""

import torch

from inference_patches.runtime import devices

PerRow = torch.Tensor | None


def prepare(device: torch.device) -> None:
    devices.load("top_k_top_p", device)


def refusal(logits: torch.Tensor, top_k: PerRow, top_p: PerRow) -> str | None:
    if logits.dtype != torch.float32 or not logits.is_contiguous() or not logits.numel():
        return "the logits are not contiguous rows of float32"
    for limits, dtype in ((top_k, torch.int32), (top_p, torch.float32)):
        if limits is not None and (limits.dtype, limits.shape) != (dtype, logits.shape[:1]):
            return f"a limit is not one {dtype} for each row"
    return None


def reference_cuts(logits: torch.Tensor, top_k: PerRow, top_p: PerRow) -> torch.Tensor:
    falling = logits.sort(descending=True).values
    cuts = falling[:, -1:]
    if top_k is not None:
        cuts = falling.gather(1, top_k.clamp(1, logits.shape[1]).long()[:, None] - 1)
    if top_p is not None:
        masses = falling.double().masked_fill(falling < cuts, -torch.inf).softmax(1).cumsum(1)
        short = (masses[:, :-1] < top_p[:, None]) | (top_p[:, None] >= 1)
        cuts = cuts.maximum(falling.gather(1, short.sum(1, keepdim=True)))
    return cuts


def truncate(logits: torch.Tensor, top_k: PerRow, top_p: PerRow) -> torch.Tensor:
    """In place. A k of the vocabulary's size, or a p of 1, cuts nothing."""
    if reason := refusal(logits, top_k, top_p):
        raise ValueError(f"top_k_top_p: {reason}")
    if not logits.is_cuda:
        return logits.masked_fill_(logits < reference_cuts(logits, top_k, top_p), -torch.inf)
    devices.launch("top_k_top_p", logits.device, logits, top_k, top_p)
    return logits

"""Rounds of speculation through the server, of the single-rank proxy or a real checkpoint."""

import torch

from inference_patches.serving.arguments import CommandLine
from inference_patches.suites.round import choices, drafts, flash_next
from inference_patches.suites.support.timing import Report


def bench(device: torch.device, line: CommandLine | None = None) -> Report:
    """`line` is that of `serve`, for an owner's checkpoint in place of the proxy."""
    if line:
        return choices.compare(line)
    dense, mixture = drafts.time_the_proxy(device), flash_next.time_the_proxy(device)
    return Report(dense.rows + mixture.rows, dense.notes + mixture.notes)

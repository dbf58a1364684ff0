"""Act-order: a g_idx gives each input its group, so that a group's inputs are scattered.

An input's *place* is where it stands once every group's inputs are side by side.
"""

from collections.abc import Mapping

import torch

from inference_patches.errors import CheckpointError

PLACES = "places"  # among the parts that a scheme reads
_MOST_RANKS = 16


def places(tensor: str, group_index: torch.Tensor, group_size: int) -> torch.Tensor | None:
    """None if the inputs are in their places, as in most checkpoints that have a g_idx."""
    group_index, inputs = group_index.cpu().long(), len(group_index)
    groups = torch.arange(inputs) // (group_size or inputs)
    if torch.equal(group_index, groups) or (group_index == -1).all():  # as never calibrated
        return None
    found, order = group_index.sort(stable=True)
    if not torch.equal(found, groups):
        raise CheckpointError(
            f"{tensor} does not put {inputs} inputs in groups of {group_size or inputs}. "
            "Download it again."
        )
    return order.argsort()


def splits(places: torch.Tensor, ranks: int) -> bool:
    """Whether every input is on the rank that has its group's scales."""
    share, rest = divmod(len(places), ranks)
    return not rest and torch.equal(places // share, torch.arange(len(places)) // share)


def of_rank(by_module: Mapping[str, torch.Tensor | None], share: range) -> torch.Tensor | None:
    """Within a rank's share of the inputs, for the modules of one fused layer."""
    (module, whole), *others = by_module.items()
    for other, its in others:
        is_same = whole is its if whole is None or its is None else torch.equal(whole, its)
        if not is_same:
            raise CheckpointError(
                f"vLLM runs {module} and {other} as one layer, and the g_idx of each orders their "
                "inputs otherwise. Take a checkpoint with no act-order."
            )
    if whole is None:
        return None
    if not splits(whole, len(whole) // len(share)):
        sizes = (size for size in range(1, _MOST_RANKS + 1) if splits(whole, size))
        raise CheckpointError(
            f"{module} has act-order, which scatters its groups over the ranks. Tensor-parallel "
            f"sizes that work for this layer: {', '.join(map(str, sizes))}."
        )
    return whole[share.start : share.stop] - share.start

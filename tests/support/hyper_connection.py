import torch

from inference_patches.ops import hc


def random_weights(hidden, lowrank, dtype, device, injects=True, shared_norm=False):
    width = 4 * hidden
    tensors = (
        torch.randn(hidden if shared_norm else width) / 3,
        torch.randn(lowrank + 4 * injects, width) * 4 / width**0.5,
        torch.randn(width, lowrank) * 2 / lowrank**0.5,
    )
    return hc.Weights(*(tensor.to(device, dtype) for tensor in tensors), 1e-6)


def random_inputs(tokens, hidden, dtype, device):
    # Streams of unequal size, down to where eps matters.
    sizes = torch.tensor([1e-3, 0.3, 1, 20]).repeat_interleave(hidden)
    tensors = (
        torch.randn(tokens, 4 * hidden) * sizes,
        torch.randn(tokens, hidden),
        4 * torch.randn(tokens, 4),
    )
    return hc.Inputs(*(tensor.to(device, dtype) for tensor in tensors))

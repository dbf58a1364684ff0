"""The trainer's query RMS, and stock SGLang's order of summation, from their definitions."""

import torch


def tree_sum(values):
    """The first half's tree plus the second half's is the tree of adjacent pairs."""
    if values.shape[-1] == 1:
        return values
    return tree_sum(values.unflatten(-1, (2, -1))).squeeze(-1).sum(-1, keepdim=True)


def stock_sglang_sum(squares):
    """Each of 32 lanes adds its 16 values in turn, and then far lanes meet first."""
    lanes = sum(squares.unflatten(-1, (2, 32, 8)).transpose(-3, -2).flatten(-2).unbind(-1))
    while lanes.shape[-1] > 1:
        lanes = torch.add(*lanes.chunk(2, dim=-1))
    return lanes


def norm(x, eps, total=tree_sum):
    values = x.float()
    return (values * (total(values.square()) / x.shape[-1] + eps).rsqrt()).to(x.dtype)


def native(x, eps):
    values = x.float()
    return (values * (values.square().mean(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def exact(x, eps):
    return torch.nn.functional.rms_norm(x.double(), x.shape[-1:], eps=eps)


def contracted_product(x, y):
    """Torch's complex product on a GPU, which rounds only the second product of each part."""
    real = x.real.double() * y.real - x.imag * y.imag
    imaginary = x.real.double() * y.imag + x.imag * y.real
    return torch.complex(real.float(), imaginary.float())


def with_rope(normed, freqs_cis, positions, product=torch.mul):
    tail = normed[..., -64:].float()
    pairs = torch.complex(tail[..., 0::2], tail[..., 1::2])
    turned = product(pairs, freqs_cis[positions].unsqueeze(1))
    result = normed.clone()
    result[..., -64::2], result[..., -63::2] = turned.real, turned.imag
    return result

"""Stored weights in FP64, from the formats' definitions."""

import re
from collections import namedtuple

import torch

Integers = namedtuple("Integers", "bits codes scales zeros group_size group_index")

# Between them, every width, group size and option.
INTEGER_FORMATS = [
    "int4 g128",
    "int4 g32 zeros",
    "int4 g64 zeros act-order",
    "int4 zeros",
    "int8 g64",
    "int8 g16 zeros",
]


def small_float(codes, exponent_bits, fraction_bits):
    codes = codes.view(torch.uint8).long()
    fraction = (codes % 2**fraction_bits).double() / 2**fraction_bits
    exponent = (codes // 2**fraction_bits % 2**exponent_bits).double()
    bias = 2 ** (exponent_bits - 1) - 1
    magnitude = ((exponent > 0) + fraction) * 2 ** (exponent.clamp(min=1) - bias)
    return magnitude * (1 - 2 * (codes >> (exponent_bits + fraction_bits)))


def _dense_integers(bits, codes, scales, zeros, group_size, group_index):
    inputs = torch.arange(codes.shape[1] * 8 // bits)
    values = codes.cpu().long()[:, inputs * bits // 8] // 2 ** (inputs * bits % 8) % 2**bits
    groups = inputs // (group_size or len(inputs)) if group_index is None else group_index.cpu()
    groups = groups.view(-1, len(inputs))
    groups = groups.repeat_interleave(len(codes) // len(groups), dim=0).long()
    zeros = 2 ** (bits - 1) if zeros is None else zeros.cpu().long().gather(1, groups)
    return (values - zeros) * scales.cpu().double().gather(1, groups)


def _random_integers(format, gains, columns, device, experts):
    """As "int4 g32 zeros act-order". With no group size it is by channel."""
    bits, group_size = map(int, re.match(r"int(\d)(?: g(\d+))?", format).groups(default=0))
    shape = len(gains), -(-columns // (group_size or columns))
    codes = torch.randint(256, (len(gains), columns * bits // 8), dtype=torch.uint8)
    scales = (4 * torch.randn(shape) * gains / 2**bits).to(
        torch.half if "zeros" in format else torch.bfloat16
    )
    zeros = torch.randint(2**bits, shape).byte().to(device) if "zeros" in format else None
    index = None
    if "act-order" in format:
        index = (torch.rand(experts, columns).argsort() // group_size).int().squeeze(0).to(device)
    return Integers(bits, codes.to(device), scales.to(device), zeros, group_size, index)


def dense(stored):
    """`stored` maps the last part of each tensor's name to the tensor, unless it is of integers."""
    if isinstance(stored, Integers):
        return _dense_integers(*stored)
    stored = {name: tensor.cpu() for name, tensor in stored.items()}
    if "weight_packed" in stored:
        nibbles = stored["weight_packed"]
        values = torch.empty(len(nibbles), 2 * nibbles.shape[1], dtype=torch.float64)
        values[:, 0::2] = small_float(nibbles % 16, 2, 1)
        values[:, 1::2] = small_float(nibbles // 16, 2, 1)
        scales = small_float(stored["weight_scale"], 4, 3).repeat_interleave(16, dim=1)
        return values * scales / stored["weight_global_scale"].double().reshape(-1, 1)
    if "weight_scale_inv" in stored:
        rows, columns = (torch.arange(size) // 128 for size in stored["weight"].shape)
        scales = stored["weight_scale_inv"].double()[rows[:, None], columns]
        return small_float(stored["weight"], 4, 3) * scales
    if "weight_scale" in stored:
        return small_float(stored["weight"], 4, 3) * stored["weight_scale"].double().reshape(-1, 1)
    return stored["weight"].double()


def random_stored(format, rows, columns, device="cpu", experts=1):
    """Any finite code and scale, with a multiplier per row that keeps outputs near 1."""

    def e4m3(*size):
        codes = torch.randint(127, size) + 128 * torch.randint(2, size)
        return codes.to(torch.uint8).view(torch.float8_e4m3fn)

    gains = (0.5 + torch.rand(rows, 1)) / columns**0.5
    if format.startswith("int"):
        return _random_integers(format, gains, columns, device, experts)
    if format == "fp16":
        stored = {"weight": (torch.randn(rows, columns) * gains).half()}
    elif format == "fp8":
        stored = {"weight": e4m3(rows, columns), "weight_scale": gains / 100}
    elif format == "fp8_block":
        scales = (0.2 + torch.rand(-(-rows // 128), -(-columns // 128))) / columns**0.5 / 100
        stored = {"weight": e4m3(rows, columns), "weight_scale_inv": scales}
    else:
        stored = {
            "weight_packed": torch.randint(256, (rows, columns // 2), dtype=torch.uint8),
            "weight_scale": e4m3(rows, columns // 16),
            "weight_global_scale": 300 / gains,
        }
    return {name: tensor.to(device) for name, tensor in stored.items()}


def rounding_variance(exact):
    """Of rounding each value to FP16: the error is uniform over one step."""
    steps = 2 ** (exact.abs().log2().floor().clamp(min=-14) - 10)
    return steps**2 / 12


def limit(tokens):
    """Of a linear's error, in `roundings`."""
    return 1.5 if tokens <= 192 else 2.5


def roundings(actual, exact):
    """The RMS error, in units of that of rounding the exact result to FP16."""
    assert actual.shape == exact.shape and actual.dtype == torch.float16
    assert actual.isfinite().all() and exact.any()
    return ((actual.cpu().double() - exact).norm() / (exact.half().double() - exact).norm()).item()

"""Random stored weights, and their exact products, worked out without the packed layout."""

import torch

from inference_patches.formats.quantize import Integers, quantize
from inference_patches.formats.stored_linear import Stored

# Bits, the inputs that share a scale (0 for all), and whether there are zero points.
_INTEGERS = {
    "int4": (4, 128, False),
    "int4 g32 zeros": (4, 32, True),
    "int8": (8, 128, False),
    "int8 channel zeros": (8, 0, True),
}
INTEGER_KINDS = tuple(_INTEGERS)


def _random_integers(kind: str, gains: torch.Tensor, columns: int) -> Integers:
    bits, group_size, has_zeros = _INTEGERS[kind]
    rows, groups, device = len(gains), -(-columns // (group_size or columns)), gains.device
    codes = torch.randint(256, (rows, columns * bits // 8), dtype=torch.uint8, device=device)
    scales = (2 + torch.rand(rows, groups, device=device)) * gains / 2**bits / columns**0.5
    zeros = torch.randint(2**bits, scales.shape, dtype=torch.uint8, device=device)
    return Integers(bits, codes, scales.half(), zeros if has_zeros else None, group_size)


def random_stored(format: str, rows: int, columns: int, device: torch.device) -> Stored | Integers:
    """`format` is a floating-point one, or one of INTEGER_KINDS."""
    gains = 0.5 + torch.rand(rows, 1, device=device)
    if format in _INTEGERS:
        return _random_integers(format, gains, columns)
    return quantize(torch.randn(rows, columns, device=device) * gains / columns**0.5, format)


def random_activations(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, device=device).half()


def stored_bytes(stored: Stored | Integers) -> int:
    parts = stored if isinstance(stored, Integers) else stored.values()
    return sum(part.nbytes for part in parts if isinstance(part, torch.Tensor))


def _nibbles(pairs: torch.Tensor) -> torch.Tensor:
    return torch.stack((pairs % 16, pairs // 16), dim=-1).flatten(1)


def _exact_integers(stored: Integers) -> torch.Tensor:
    codes = (_nibbles(stored.codes) if stored.bits == 4 else stored.codes).double()
    columns = codes.shape[1]
    groups = torch.arange(columns, device=codes.device) // (stored.group_size or columns)
    zeros = 2 ** (stored.bits - 1) if stored.zeros is None else stored.zeros[:, groups]
    return (codes - zeros) * stored.scales[:, groups]


def exact_weight(stored: Stored | Integers) -> torch.Tensor:
    if isinstance(stored, Integers):
        return _exact_integers(stored)
    if "weight_scale_inv" in stored:
        codes, scales = stored["weight"].double(), stored["weight_scale_inv"].double()
        return codes * scales.kron(scales.new_ones(128, 128))[: len(codes), : codes.shape[1]]
    if "weight_packed" not in stored:
        return stored["weight"].double() * stored.get("weight_scale", torch.tensor(1)).double()
    codes = _nibbles(stored["weight_packed"])
    exponent, fraction = (codes // 2 % 4).double(), (codes % 2).double() / 2
    magnitude = torch.where(exponent > 0, (1 + fraction) * 2 ** (exponent - 1), fraction)
    scales = stored["weight_scale"].double().repeat_interleave(16, dim=1)
    return torch.where(codes >= 8, -magnitude, magnitude) * scales / stored["weight_global_scale"]

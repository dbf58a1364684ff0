"""Random stored weights, and their exact products, worked out without the packed layout."""

import torch

from inference_patches.formats.quantize import quantize
from inference_patches.formats.stored_linear import Stored


def random_stored(format: str, rows: int, columns: int, device: torch.device) -> Stored:
    gains = 0.5 + torch.rand(rows, 1, device=device)
    return quantize(torch.randn(rows, columns, device=device) * gains / columns**0.5, format)


def random_activations(rows: int, columns: int, device: torch.device) -> torch.Tensor:
    return torch.randn(rows, columns, device=device).half()


def exact_weight(stored: Stored) -> torch.Tensor:
    if "weight_scale_inv" in stored:
        codes, scales = stored["weight"].double(), stored["weight_scale_inv"].double()
        return codes * scales.kron(scales.new_ones(128, 128))[: len(codes), : codes.shape[1]]
    if "weight_packed" not in stored:
        return stored["weight"].double() * stored.get("weight_scale", torch.tensor(1)).double()
    nibbles = stored["weight_packed"]
    codes = torch.stack((nibbles % 16, nibbles // 16), dim=-1).flatten(1)
    exponent, fraction = (codes // 2 % 4).double(), (codes % 2).double() / 2
    magnitude = torch.where(exponent > 0, (1 + fraction) * 2 ** (exponent - 1), fraction)
    scales = stored["weight_scale"].double().repeat_interleave(16, dim=1)
    return torch.where(codes >= 8, -magnitude, magnitude) * scales / stored["weight_global_scale"]

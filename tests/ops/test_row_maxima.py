import math

import pytest
import torch

from inference_patches.ops import row_maxima
from tests.support.tensors import ON_KERNELS, sized


def arrived(rows):
    parts = row_maxima.send(rows)
    if rows.device.type == "cuda":
        torch.cuda.synchronize()
    return parts.amax(dim=1).double()


@pytest.mark.parametrize("width", [8, 1000, 1001, 62_080, 248_320, 300_000])
def test_a_maximum_or_nan_is_found_wherever_it_lies(device, width):
    padded = torch.randn(9, width + 64, device=device).half()
    padded[:, width:] = math.nan
    rows = padded[:, :width]
    rows[1], rows[2, 1:] = -math.inf, -math.inf
    rows[3, 0], rows[4, -1], rows[5, torch.randint(width, ())] = math.nan, math.nan, math.nan
    rows[6, -1], rows[7, width // 2] = math.inf, 65504
    expected = torch.from_numpy(rows.cpu().double().numpy().max(axis=1))
    torch.testing.assert_close(arrived(rows), expected, rtol=0, atol=0, equal_nan=True)


@ON_KERNELS
def test_a_result_outlives_the_next_steps(device, monkeypatch):
    rows = sized(device, 4000, 4)
    monkeypatch.setattr(row_maxima, "_RING_ROWS", sized(device, row_maxima._RING_ROWS, 64))
    steps = torch.randn(40, rows, 8, device=device).half()
    sent = [row_maxima.send(rows) for rows in steps]
    expected = steps.amax(dim=2).cpu()
    for parts, maxima in zip(sent[-15:], expected[-15:], strict=True):
        assert torch.equal(parts.amax(dim=1).half(), maxima)

import pytest
import torch

from inference_patches.formats import quantize
from inference_patches.ops import linear


@pytest.mark.parametrize(("format", "step"), [("fp8", 2**-3), ("nvfp4", 2**-1)])
def test_a_matrix_rounded_in_pieces_keeps_its_rows_apart(format, step):
    matrix = torch.randn(200, 64) * 4.0 ** torch.arange(-3, 4).repeat_interleave(32)[:200, None]
    matrix[32:64] = 0
    weight = quantize.rounded(matrix.split(32), format)
    found = linear.reference(torch.eye(64).half(), weight).float().T
    peaks = matrix.view(200, -1, 16).abs().amax(dim=2).repeat_interleave(16, dim=1)
    assert ((found - matrix).abs() <= step / 2 * peaks).all()

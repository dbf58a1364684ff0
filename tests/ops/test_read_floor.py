import pytest
import torch

from inference_patches.runtime import devices
from tests.support.tensors import ON_KERNELS


@ON_KERNELS
@pytest.mark.parametrize("marked", [0, 1023, 1024, 5002])
def test_reads_every_unit(device, marked):
    """The kernel counts the threads whose bytes fold to all ones."""
    devices.load("read_floor", device)
    units = torch.zeros(5003, 16, dtype=torch.uint8, device=device)
    units[marked, 12:] = 255
    count = torch.zeros(1, dtype=torch.int32, device=device)
    devices.launch("read_floor", device, units, count)
    assert count.item() == 1

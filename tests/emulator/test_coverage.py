"""Runs after all other tests, in the process of the emulated ones."""

import pytest

from inference_patches.runtime import native
from tests.emulator import driver

# Each kernel that the default run does not launch, and why.
EXCUSED = {}


@pytest.mark.emulated
def test_every_kernel_was_launched(pytestconfig):
    if any(map(pytestconfig.getoption, ("file_or_dir", "keyword", "deselect", "lf"))):
        pytest.skip("needs all of the emulated tests")
    idle = [kernel.name for kernel in native.kernels() if kernel.name not in driver.launched]
    assert idle == sorted(EXCUSED)

import pytest
import torch

# The card with its own build, and with a V100's tensor-core instruction and grids.
AS_V100 = "as_v100"
GPUS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda:0", AS_V100)]
EMULATED = "emulated"  # a V100 on the CPU: see tests/emulator/
KERNELS = [pytest.param(EMULATED, marks=pytest.mark.emulated), *GPUS]
# For a test that on a CPU would compare the reference with itself.
ON_KERNELS = pytest.mark.parametrize("device", KERNELS, indirect=True)
# For a test of CUDA graphs, or of sizes that the emulator would take minutes for.
ON_GPUS = pytest.mark.parametrize("device", GPUS, indirect=True)

GUARD = 40


def sized(device, on_a_gpu, on_a_cpu):
    return on_a_gpu if device.type == "cuda" else on_a_cpu


def slow_to_emulate(when=lambda: True):
    """The emulator runs these cases only with --full. `when` takes any of the test's parameters."""
    return pytest.mark.slow_to_emulate.with_args(when)


def poisoned(rows, columns, device, dtype=torch.half):
    """A NaN output inside a NaN buffer, and a check that the surroundings stayed as they were."""
    buffer = torch.full((rows * columns + 2 * GUARD,), torch.nan, dtype=dtype, device=device)

    def guards_intact():
        return bool(buffer[:GUARD].isnan().all() and buffer[-GUARD:].isnan().all())

    return buffer[GUARD:-GUARD].view(rows, columns), guards_intact


def activations(rows, columns, device):
    """Random rows, followed in memory by NaN that no kernel may read into a result."""
    x, _ = poisoned(rows, columns, device)
    return x.copy_(torch.randn(rows, columns))


def same_bits(first, second):
    assert first.isfinite().all() and first.any()
    return first.shape == second.shape and torch.equal(
        first.view(torch.int16), second.view(torch.int16)
    )

"""The emulator finds what a GPU hides."""

import ctypes
import os
import struct
import subprocess
import sys

import pytest
import torch

from inference_patches.runtime import devices, native
from tests.emulator import build, cubin, driver, v100

PROBES = build.HERE / "probes.cuh"
WORDS = torch.arange(128, dtype=torch.int32)


def launch(name, is_faulty=False, grid=1, block=128, shared_bytes=512, seed=0, **resources):
    """Returns the 129 words that the probe may write."""
    words, out = WORDS.clone(), torch.zeros(129, dtype=torch.int32)
    fields = struct.pack("PPi4x", words.data_ptr(), out.data_ptr(), is_faulty)
    needs = cubin.Resources(registers=32, shared_bytes=0, launch_bound=1024)._replace(**resources)
    driver.call.extents = [v100.extent(words), v100.extent(out)]
    driver.turns.seed(seed)
    grid = (grid, 1, 1) if isinstance(grid, int) else grid
    argument = ctypes.cast(fields, ctypes.c_void_p)
    driver.launch(driver.Kernel(name, PROBES, needs), grid, (block, 1, 1), shared_bytes, argument)
    return out


@pytest.mark.parametrize("name", ["reverse", "reverse_in_a_warp"])
def test_without_its_barrier_a_kernel_is_wrong_in_every_order(name):
    for seed in range(20):
        assert launch(name, seed=seed)[:128].equal(WORDS.flip(0))
        assert launch(name, is_faulty=True, seed=seed).min() == -1


def test_shared_memory_starts_as_nan():
    assert launch("read_unwritten")[:128].view(torch.float16).isnan().all()


def test_the_seed_decides_the_order_of_blocks_warps_and_lanes():
    orders = torch.stack([launch("take_turns", grid=2, block=64, seed=s) for s in (*range(20), 0)])
    assert orders[0].equal(orders[-1])
    for other in (1, 32, 64):
        assert set((orders[:, 0] < orders[:, other]).tolist()) == {False, True}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("leave_early", r"waits at \S+probes.cuh:\d+, but thread \(77, 0, 0\) has exited"),
        ("part_ways", r"but thread \(32, 0, 0\) waits at"),
        ("miss_a_shuffle", r"but thread \(64, 0, 0\) waits at"),
        ("load_past_the_end", r"thread \(127, 0, 0\) reaches outside every tensor at \S+ptx.cuh"),
        ("load_misaligned", "misaligned access"),
        ("store_past_shared_memory", "past the end of its shared memory"),
    ],
)
def test_a_fault_fails_the_launch_and_is_placed(name, message):
    launch(name)
    with pytest.raises(RuntimeError, match=f"^{name}: in block .*{message}"):
        launch(name, is_faulty=True)


@pytest.mark.parametrize(
    ("beyond", "message"),
    [
        ({"block": 1025}, "no GPU takes"),
        ({"grid": 0}, "no GPU takes"),
        ({"grid": (1, 65536, 1)}, "no GPU takes"),
        ({"launch_bound": 96}, "128 threads are over its 96"),
        ({"block": 1024, "registers": 72}, "1024 threads are over its 896"),
        ({"shared_bytes": 49153}, "49153 bytes of shared memory are over its 49152"),
    ],
)
def test_a_launch_beyond_voltas_limits_is_refused(beyond, message):
    with pytest.raises(RuntimeError, match=message):
        launch("leave_early", **beyond)


def test_no_kernel_is_granted_over_96_kb():
    kernel = driver.Kernel("leave_early", PROBES, cubin.Resources(32, 1024, 1024), 96 << 10)
    with pytest.raises(RuntimeError, match="are over its 97280"):
        driver.launch(kernel, (1, 1, 1), (32, 1, 1), 96 << 10, None)


def test_the_registers_are_those_that_ptxas_reported():
    for operator in ("linear", "top_k_top_p"):
        found = cubin.read(native.build(operator, devices.VOLTA).read_bytes())
        reported = {kernel.name: kernel.registers for kernel in native.kernels(operator)}
        assert {name: needs.registers for name, needs in found.items()} == reported


def sanitized(*arguments):
    """Python, with tensors between red zones. `build` then compiles the checks into kernels."""
    runtimes = (build.runtime(name) for name in ("libasan.so", "libstdc++.so"))
    options = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=build.ROOT,
        env=os.environ | options | {"CUDA_VISIBLE_DEVICES": ""},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.full
def test_the_sanitizer_finds_a_plain_read_past_the_end():
    probe = f"from {__name__} import launch; launch('index_past_the_end', True)"
    report = sanitized("-c", probe).stdout
    assert "heap-buffer-overflow" in report and "probes.cuh" in report, report


@pytest.mark.full
def test_the_emulated_tests_pass_under_the_sanitizer():
    done = sanitized("-m", "pytest", "-m", "emulated", "-qx", "--capture=sys")
    assert done.returncode == 0, done.stdout[-8000:]

import contextlib
import inspect
import os

import pytest
import torch
from hypothesis import settings

from inference_patches import envs
from inference_patches.runtime import devices, host_memory
from inference_patches.serving.launch import LOOPBACK, SILENT
from inference_patches.synthetic import shapes, writer
from tests.support.tensors import AS_V100, EMULATED, KERNELS

# The longest go first, so that the workers end together. The coverage needs all the others.
ORDER = {"test_speculation.py": -1, "test_install.py": -1, "test_coverage.py": 1}

settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="add the whole served matrix")


def pytest_configure(config):
    os.environ.update(SILENT | LOOPBACK)
    if not torch.cuda.device_count():  # or each of a server's processes imports vLLM anew
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    for name in [name for name in os.environ if name.startswith((envs.PREFIX, "SGLANG_DSV4"))]:
        del os.environ[name]


def _is_slow_to_emulate(item):
    conditions = (marker.args[0] for marker in item.iter_markers("slow_to_emulate"))
    return item.get_closest_marker("emulated") and any(
        when(*(item.callspec.params[name] for name in inspect.signature(when).parameters))
        for when in conditions
    )


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some GPU tests need the card to themselves. More CPU servers at once need more memory."""
    return 0 if torch.cuda.device_count() else 2


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: ORDER.get(item.path.name, 0))
    for item in items:
        # One worker takes a whole file, so that its servers start once, or all emulated tests.
        if config.getoption("loadgroup", False) and not item.get_closest_marker("xdist_group"):
            group = EMULATED if item.get_closest_marker("emulated") else str(item.path)
            item.add_marker(pytest.mark.xdist_group(group))
        if _is_slow_to_emulate(item):
            item.add_marker(pytest.mark.full)
        if item.get_closest_marker("gpu") and not torch.cuda.device_count():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        elif item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="needs --full"))


@pytest.fixture(autouse=True)
def _kernel_build(request):
    parameters = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    devices.imitate_v100(parameters.get("device") == AS_V100)
    with contextlib.ExitStack() as stack:
        if request.node.get_closest_marker("emulated"):
            from tests.emulator import v100

            stack.enter_context(v100.emulating(seed=request.node.name))
        yield


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpus", list)


@pytest.fixture
def steady_memory(monkeypatch):
    """For comparing two diagnoses: the host cache follows the free memory."""
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 16 << 30)


@pytest.fixture(scope="session", params=["cpu", *KERNELS])
def device(request):
    """The references on a CPU and the kernels on the emulator and a GPU, under the same tests."""
    from inference_patches.ops import hc
    from inference_patches.suites.decode import samples

    device = torch.device("cpu" if request.param in ("cpu", EMULATED) else "cuda:0")
    samples.prepare(device)
    hc.prepare(device)
    return device


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from tests.support import agent

    folder = tmp_path_factory.mktemp("any-name")
    writer.write_checkpoint(folder, shapes.DEMO, seed=1)
    agent.add_script(folder)
    return folder

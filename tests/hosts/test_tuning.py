import os
import subprocess
import sys

import pytest

# In a process of its own: pinning lasts, and importing vLLM's GDN kernels fixes its platform.
PREFILL_WITHOUT_TIMING = """
import torch
from tests.standin import v100_standin
v100_standin.register()
from triton.runtime.autotuner import Autotuner
from vllm.model_executor.layers.fla.ops import chunk_gated_delta_rule
from inference_patches.hosts.vllm.platform.kernel_pins import pin_gdn_prefill

pin_gdn_prefill()
del Autotuner._bench
q, k, v = torch.randn(3, 1, 100, 4, 128, dtype=torch.half, device="cuda")
out, _ = chunk_gated_delta_rule(
    q, k, v,
    g=-torch.rand(1, 100, 4, device="cuda"),
    beta=torch.rand(1, 100, 4, dtype=torch.half, device="cuda"),
    initial_state=torch.zeros(1, 4, 128, 128, device="cuda"),
    output_final_state=True,
    cu_seqlens=torch.tensor([0, 100], dtype=torch.int32, device="cuda"),
    use_qk_l2norm_in_kernel=True,
)
assert out.isfinite().all() and out.any()
"""
PINNED_KERNELS_EXIST = """
import importlib
from inference_patches.hosts.vllm.platform.kernel_pins import VOLTA_PREFILL_CONFIGS
from inference_patches.hosts.vllm.platform.kernel_pins import pin_inductor_reductions

for module, name in VOLTA_PREFILL_CONFIGS:
    assert hasattr(importlib.import_module(f"vllm.model_executor.layers.fla.ops.{module}"), name)

import torch._inductor.config as inductor
ours, users = {"benchmark_combo_kernel": True}, {"deterministic": False}
pin_inductor_reductions(ours)
pin_inductor_reductions(users)
assert ours == {"deterministic": True, "benchmark_combo_kernel": False}
assert users == {"deterministic": False}
assert all(hasattr(inductor, option) for option in ours)
"""


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(PINNED_KERNELS_EXIST, id="the pinned kernels and options exist"),
        pytest.param(PREFILL_WITHOUT_TIMING, id="prefill times nothing", marks=pytest.mark.gpu),
    ],
)
def test_pins(script, tmp_path):
    environment = os.environ | {"VLLM_SM70_ANY_DEVICE": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()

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
from vllm.third_party.flash_linear_attention.ops import chunk_gated_delta_rule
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


@pytest.mark.gpu
def test_pinned_prefill_times_nothing(tmp_path):
    environment = os.environ | {"VLLM_SM70_ANY_DEVICE": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", PREFILL_WITHOUT_TIMING], env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr.decode()

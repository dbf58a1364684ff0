"""What loading the plugin does to a fresh vLLM process."""

import os
import subprocess
import sys
import textwrap
from importlib import metadata

import pytest

from inference_patches import vllm_version
from inference_patches.errors import SetupError

ANY_DEVICE = {"VLLM_SM70_ANY_DEVICE": "1"}
LINEAR = {"VLLM_SM70_QUANT_LINEAR": "1"}


def load_plugins(flags, before="", after=""):
    script = "\n".join(
        [
            textwrap.dedent(before),
            "from vllm.plugins import load_general_plugins",
            "load_general_plugins()",
            textwrap.dedent(after),
        ]
    )
    return subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | flags,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_with_the_flags_off_the_host_is_untouched_and_a_misspelt_one_is_named():
    result = load_plugins(
        {"VLLM_SM70_QUANT_LINEAR": "0", "VLLM_SM70_QUANT_LINAER": "1"},
        after="""
        import sys, torch
        from vllm.model_executor.custom_op import op_registry_oot
        from vllm.model_executor.layers import quantization
        from vllm.platforms import current_platform
        assert not op_registry_oot and not quantization._CUSTOMIZED_METHOD_TO_QUANT_CONFIG
        assert type(current_platform).__module__.startswith("vllm.")
        assert not torch.cuda.is_initialized()
        print(sorted(name for name in sys.modules if name.startswith("inference_patches.")))
        assert "inference_patches_native.bindings" not in sys.modules
        """,
    )
    assert result.returncode == 0, result.stdout
    assert "hooks" not in result.stdout and "inference_patches.hosts.vllm" in result.stdout
    assert "QUANT_LINAER is not a flag" in result.stdout


def test_the_projection_alone_stops_the_start_as_plugins_load():
    result = load_plugins(ANY_DEVICE | {"VLLM_SM70_GDN_QPN8_BA_SPLIT": "1"})
    assert result.returncode == 1
    assert "VLLM_SM70_GDN_QPN8_BA_SPLIT=1 needs VLLM_SM70_GDN_RMSNORM_ONEPASS=1" in result.stdout


@pytest.mark.parametrize(
    ("breakage", "message"),
    [
        (
            "import sys; sys.modules['inference_patches_native.bindings'] = None",
            "The compiled extension does not load",
        ),
        (
            "from inference_patches_native import bindings; del bindings.linear",
            "The native operator linear is missing",
        ),
    ],
)
def test_a_missing_operator_stops_the_start_with_the_cure(breakage, message):
    result = load_plugins(ANY_DEVICE | LINEAR, before=breakage)
    assert result.returncode == 1
    assert message in result.stdout and "Reinstall inference-patches" in result.stdout


def test_with_no_gpu_the_start_stops_and_names_the_flag_that_admits_a_cpu():
    result = load_plugins(LINEAR)
    assert result.returncode == 1
    assert "no NVIDIA GPU" in result.stdout and "VLLM_SM70_ANY_DEVICE=1" in result.stdout


def test_beside_a_fork_that_reads_the_same_flags_we_stay_inert():
    result = load_plugins(
        {"VLLM_SM70_GDN_QPN8_BA_SPLIT": "1"},
        before="""
        import vllm.envs
        vllm.envs.environment_variables["VLLM_SM70_GDN_QPN8_BA_SPLIT"] = lambda: "the fork's"
        """,
        after="""
        import sys
        assert vllm.envs.VLLM_SM70_GDN_QPN8_BA_SPLIT == "the fork's"
        assert "inference_patches.hosts.vllm.hooks" not in sys.modules
        """,
    )
    assert result.returncode == 0, result.stdout
    assert "1Cat-vLLM, so inference-patches stays inert" in result.stdout


def test_another_vllm_version_is_refused(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda name: "0.20.0")
    with pytest.raises(SetupError, match=r"is vLLM 0\.20\.0\. .* --no-deps vllm==0\.35\.0"):
        vllm_version.require()


def test_starting_python_imports_no_torch():
    script = "import sys; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "inference_patches.old_torch" in modules and "torch" not in modules

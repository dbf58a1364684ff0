"""The real vLLM on our platform, on the torch that users get, with no GPU."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest

from inference_patches.serving.server import Server as Node
from inference_patches.synthetic import writer
from tests.oracles import model as oracles
from tests.support import mixtures, served
from tests.support.checkpoints import altered, with_draft_layer
from tests.support.served import NO_GPU, SERVE, TINY, Server

# What we override or call. `patching` checks those that we replace or wrap.
TARGETS = {
    "config:VllmConfig": ["_get_quantization_config"],
    "engine.arg_utils": ["resolve_kv_cache_dtype_string"],
    "model_executor.model_loader.default_loader:DefaultModelLoader": ["load_weights", "load_model"],
    "model_executor.warmup.kernel_warmup": ["qwen_triton_warmup"],
    "models.qwen4_exp.nvidia.model": [
        *("HyperConnectionConfig", "Qwen4ExpQSAAttention", "_remap_qsa_cache_scale_name")
    ],
    "models.qwen4_exp.nvidia.mtp": ["HyperConnectionConfig"],
    "models.qwen4_exp.nvidia.hyperconnection:GatedResidual": ["mix", "combine", "combine_and_mix"],
    "model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention": [
        *("forward_cuda", "_forward_core", "split_ba", "get_cache_checkpoint_alignment")
    ],
    "platforms.cuda:CudaPlatform": [
        *("import_kernels", "is_arch_support_pdl", "use_custom_allreduce"),
        *("get_default_ir_op_priority", "apply_config_platform_defaults"),
    ],
    "v1.attention.backend:AttentionBackend": ["supported_kv_cache_layouts"],
    "v1.sample.ops.topk_topp_sampler": ["apply_top_k_top_p"],
    "v1.worker.gpu.model_states.mamba_hybrid:MambaHybridAttnMetadata": ["get_extra_attn_kwargs"],
    "v1.worker.gpu_worker:Worker": ["execute_model", "sample_tokens", "compile_or_warm_up_model"],
}
CHECK = """
import json, pkgutil, sys, torch, vllm
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from inference_patches.hosts.vllm import register
from inference_patches.runtime import toolchain
from inference_patches.hosts.vllm.platform import kernel_pins
from inference_patches.hosts.vllm.platform.volta import VoltaPlatform

assert vllm.__version__ == "0.35.0" and isinstance(current_platform, VoltaPlatform)
toolchain.require_volta_torch()
for place, names in json.loads(sys.argv[1]).items():
    for name in names:
        getattr(pkgutil.resolve_name("vllm." + place), name)
load_general_plugins()
register()  # twice is harmless
assert not torch.cuda.is_initialized()
kernel_pins.pin_gdn_prefill()
from inference_patches.hosts.vllm.platform import collectives
from inference_patches.hosts.vllm import routing
cache = vllm.config.VllmConfig().cache_config
assert (cache.enable_extensible_kv_cache, cache.gpu_memory_utilization) == (False, 0.9)
from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary
collectives.accept_older_nccl()
assert NCCLLibrary().ncclGetVersion()
assert "/vllm/_" not in open("/proc/self/maps").read()
"""
# As with a card and no flag, where vLLM chooses its own platform and that loads its libraries.
COMMANDS = """
import sys, torch, types, vllm.platforms
from inference_patches.serving import doctor
from inference_patches.suites import baselines
from inference_patches.runtime.inventory import imagined

assert vllm.platforms._current_platform is None
vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
assert doctor.examine(sys.argv[1], imagined=imagined("4x32"))[1]
card = types.SimpleNamespace(name="V100", major=7, minor=0, multi_processor_count=80)
torch.cuda.get_device_properties = lambda *_: card
torch.cuda.get_device_capability = lambda *_: (7, 0)
assert getattr(baselines, sys.argv[2])()
import vllm.models.qwen4_exp.nvidia.ops.hc
assert vllm.platforms.current_platform.is_cuda()
"""


def test_the_plugin_loads_with_no_compiled_library_and_finds_every_target():
    environment = os.environ | NO_GPU | {"VLLM_SM70_DECODE_FUSED": "1", "VLLM_SM70_ANY_DEVICE": "1"}
    command = [sys.executable, "-c", CHECK, json.dumps(TARGETS)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.full
@pytest.mark.parametrize("baseline", ["routed_norm", "top_k_top_p", "hyper_connection"])
def test_the_doctor_and_the_baselines_of_verify_and_bench_need_no_compiled_library(
    checkpoint, baseline
):
    command = [sys.executable, "-c", COMMANDS, checkpoint, baseline]
    result = subprocess.run(command, env=os.environ | served.NO_GPU, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


REFUSALS = {
    "bitsandbytes": ("DECODE_FUSED", "bitsandbytes, which has no kernel"),
    "packed": ("ATTENTION", "needs VLLM_SM70_QUANT_LINEAR=1"),
    "16-bit experts": ("ATTENTION", "has no kernels for experts"),
    "hyper-connections": ("HC_FUSED", "Set VLLM_SM70_DECODE_FUSED=1 too"),
}


@pytest.mark.full
@pytest.mark.parametrize("model", REFUSALS)
def test_what_would_need_a_compiled_library_stops_the_start_with_the_cure(
    model, checkpoint, tmp_path
):
    (flag, cure), folder = REFUSALS[model], checkpoint
    if model == "bitsandbytes":
        declared = {"quantization_config": {"quant_method": model}}
        folder = altered(checkpoint, tmp_path / "model", lambda _, config: config.update(declared))
    elif model == "16-bit experts":
        writer.write_configs(folder := tmp_path, mixtures.QWEN)
        config = json.loads((folder / "config.json").read_text())
        del config["quantization_config"]
        (folder / "config.json").write_text(json.dumps(config))
    flags = {f"VLLM_SM70_{flag}": "1", "VLLM_SM70_ANY_DEVICE": str(int(flag != "HC_FUSED"))}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *TINY]
    if model == "16-bit experts":
        command.append("--load-format=dummy")
    with Server(command, NO_GPU | flags, tmp_path / "log") as server:
        assert server.process.wait(300) != 0
        assert re.search(cure, server.log()), server.log()


def errors_of(server, folder, lengths):
    model = oracles.load(folder)
    return max(max(served.distances(model, served.complete(server, n))) for n in lengths)


@pytest.mark.full
def test_flash_next_on_two_ranks_agrees_with_transformers_and_triton_fits_a_v100(tmp_path):
    writer.write_checkpoint(tmp_path / "tensors", mixtures.TINY)
    folder = mixtures.as_published(tmp_path / "tensors", tmp_path)
    command = [*SERVE, str(folder), "-tp=2", *TINY, served.COMPILED_FOR_SM70]
    with Server(command, NO_GPU | served.PROBED, tmp_path / "log") as server:
        reports = sorted(server.wait_until_ready().route_reports(), key=len)  # the draft's first
        routes = served.FUSED, "experts: 4 nvfp4", "sparse attention: 1 Volta", "hyper-connection"
        assert len(reports) == 4 and all(route in r for r in reports[2:] for route in routes)
        assert errors_of(server, folder, (7, 70)) <= served.TOLERANCE
        compiled = set(re.findall(r"Compiled for sm_70: (\w+)", server.log()))
        assert {"_ple_conv_kernel", "_hc_gate_mix_kernel"} <= compiled


@pytest.mark.full
@pytest.mark.parametrize("layers", [[2, 2], [1, 1, 2]], ids=len)
def test_pipeline_stages_agree_with_transformers(checkpoint, tmp_path, layers):
    command = [*SERVE, str(checkpoint), f"-pp={len(layers)}", *TINY]
    with Server(command, NO_GPU, tmp_path / "log") as server:
        reports = " ".join(server.wait_until_ready().route_reports())
        assert sorted(map(int, re.findall(r"decoder: (\d) fused", reports))) == layers
        assert errors_of(server, checkpoint, (7, 70)) <= served.TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("split", ["-tp=2", "-pp=2"])
def test_two_nodes_on_loopback_agree_with_transformers(checkpoint, tmp_path, split):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = [
            "--nnodes=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free.getsockname()[1]}",
        ]
    command = [*SERVE, str(checkpoint), split, *TINY, *meeting]
    with (
        Node([*command, "--node-rank=0"], NO_GPU, tmp_path / "first") as first,
        Node([*command, "--node-rank=1", "--headless"], NO_GPU, tmp_path / "second") as second,
    ):
        assert errors_of(first.wait_until_ready(), checkpoint, (7, 70)) <= served.TOLERANCE
        fused = f"decoder: {4 if split == '-tp=2' else 2} fused"
        assert [fused in report for node in (first, second) for report in node.route_reports()] == [
            True
        ] * 2


@pytest.mark.full
@pytest.mark.parametrize("kind", ["QWEN", "TINY"])
def test_a_mixture_speculates_by_default(tmp_path, kind):
    writer.write_checkpoint(tmp_path / "plain", getattr(mixtures, kind))
    folder = with_draft_layer(tmp_path / "plain", tmp_path / "model")
    with Server([*SERVE, str(folder), *TINY], NO_GPU, tmp_path / "log") as server:
        assert errors_of(server.wait_until_ready(), folder, (7, 70)) <= served.TOLERANCE
        assert sum(served.steps_by_accepted_drafts(server)[1:]) > 0

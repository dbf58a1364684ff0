"""What stops a start before any layer is built. `doctor` and the plugin both ask."""

from collections.abc import Mapping
from typing import Any

import torch

from inference_patches import envs
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.plan.facts import Cards
from inference_patches.plan.routes import Plan

_STOCK = "serve it with stock vLLM 0.19.1, from an environment of its own"
NO_EXPERTS = (
    "On a V100 vLLM has no kernels for experts, and ours take those of Qwen's GDN models, with "
    f"{envs.QUANT_LINEAR.name}=1. For another mixture in 16 bits, {_STOCK}."
)
# What needs vLLM's compiled libraries, and what to do without it.
_COMPILED_OPTIONS = {
    "enable_sleep_mode": "stop the server to free the cards",
    "kv_transfer_config": "take --kv-cache-dtype fp8_e4m3 for twice the cache",
}


def check_options(given: Mapping[str, Any]) -> None:
    """Those of `vllm serve`, on our platform."""
    for name in filter(given.get, _COMPILED_OPTIONS):
        raise SetupError(
            f"--{name.replace('_', '-')} needs vLLM's compiled libraries, which have no code for "
            f"a V100. Drop the option, and {_COMPILED_OPTIONS[name]}."
        )


def check_compilation(mode: int | None) -> None:
    if mode:
        raise SetupError("On Volta vLLM runs without torch.compile: drop the `mode` of -cc.")


def check_routes(flags: envs.FeatureFlags) -> None:
    """Where vLLM's own platform cannot load."""
    if not flags.in_fp16:
        raise SetupError(
            "vLLM's own kernels need a newer GPU and torch, and no route of inference-patches is "
            f"on. Set {envs.DECODE_FUSED.name}=1, or use `inference-patches serve`."
        )


def check_flags(flags: envs.FeatureFlags, admits_any_device: bool) -> None:
    if flags.host_embedding and not flags.in_fp16:
        raise SetupError(
            f"{envs.HOST_EMBEDDING.name}=1 needs {envs.QUANT_LINEAR.name}=1: set both, or neither."
        )
    if flags.hyper_connection and not (flags.in_fp16 or admits_any_device):
        raise SetupError(
            f"Alone, {envs.HC_FUSED.name}=1 leaves the rest of the model to kernels that a V100 "
            f"lacks. Set {envs.DECODE_FUSED.name}=1 too, or for a newer GPU "
            f"{envs.ANY_DEVICE.name}=1."
        )


def check_target_of_dflash2(plan: Plan) -> None:
    if not plan.model.text.has_plain_gdn_stack:
        raise SetupError(
            "DFlash2 reads the layers of a Qwen3.5-style model. Take --speculation mtp."
        )


def check_quantization(method: str, is_ours: bool, flags: envs.FeatureFlags) -> None:
    """Of a quantised checkpoint, where vLLM's kernels for newer cards cannot run."""
    if not is_ours:
        raise CheckpointError(
            f"On a V100 vLLM has no kernel for {method}. Take an FP8, NVFP4 or INT4 checkpoint."
        )
    if not flags.linear:
        raise SetupError(f"On a V100 this checkpoint needs {envs.QUANT_LINEAR.name}=1.")


def check(plan: Plan) -> None:
    model, engine, flags = plan.model, plan.engine, plan.engine.flags
    if plan.is_packed and engine.dtype != torch.float16:
        raise SetupError(f"The Volta linears take FP16, not {engine.dtype}: use --dtype half.")
    if engine.has_newer_kernels:
        return
    if model.text.has_hyper_connections and not flags.decoder:
        needed = f"{envs.QUANT_LINEAR.name}=1 and {envs.ATTENTION.name}=1"
        raise SetupError(f"In FP16, a model with hyper-connections needs {needed}.")
    if model.text.has_gdn_experts and not flags.linear:
        raise SetupError(NO_EXPERTS)
    if engine.cards is not Cards.NONE and "FLASH" in (engine.attention_backend or ""):
        raise SetupError(
            f"The attention backend {engine.attention_backend} has no code for a V100. Drop the "
            f"option: {envs.ATTENTION.name}=1 brings Volta attention."
        )
    if engine.cache_type.startswith("fp8") and model.text.num_attention_heads:
        plan.attention(model.heads(engine))

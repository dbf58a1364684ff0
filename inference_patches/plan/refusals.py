"""What stops a start before any layer is built. `doctor` and the plugin both ask."""

import torch

from inference_patches import envs
from inference_patches.errors import CheckpointError, SetupError
from inference_patches.plan.facts import Cards
from inference_patches.plan.routes import Plan
from inference_patches.releases import V0_19, V0_35, Release

NO_EXPERTS = (
    f"On a V100 {V0_35} has no kernels for experts, and ours take those of Qwen's GDN models, with "
    f"{envs.QUANT_LINEAR.name}=1. For other 16-bit ones, use {V0_19}."
)


def check_flags(flags: envs.FeatureFlags, release: Release, admits_any_device: bool) -> None:
    if flags.hyper_connection and not release.has_hyper_connections:
        raise SetupError(
            f"{envs.HC_FUSED.name}=1 needs {V0_35}, and {release} has no hyper-connection models. "
            "Unset the flag, or let `inference-patches serve` choose the release."
        )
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


def check_speculation(is_asked_for: bool, has_gpu: bool) -> None:
    if is_asked_for and not has_gpu:
        raise SetupError("Speculation needs a GPU, and none is visible. Serve without it.")


def check_target_of_dflash2(plan: Plan) -> None:
    if not plan.model.has_plain_gdn_stack:
        raise SetupError(
            "DFlash2 reads the layers of a Qwen3.5-style model. Take --speculation mtp."
        )


def check_quantization(
    method: str, is_ours: bool, flags: envs.FeatureFlags, release: Release
) -> None:
    """Of a quantised checkpoint, where vLLM's kernels for newer cards cannot run."""
    if not (is_ours or release.has_volta_kernels):
        raise CheckpointError(
            f"On a V100 {release} has no kernel for {method}. Take an FP8 or NVFP4 checkpoint, or "
            f"for GPTQ, {V0_19}."
        )
    if is_ours and not flags.linear:
        raise SetupError(f"On a V100 this checkpoint needs {envs.QUANT_LINEAR.name}=1.")


def check(plan: Plan) -> None:
    model, engine, flags = plan.model, plan.engine, plan.engine.flags
    if plan.is_packed and engine.dtype != torch.float16:
        raise SetupError(f"The Volta linears take FP16, not {engine.dtype}: use --dtype half.")
    if engine.has_newer_kernels:
        return
    if model.has_hyper_connections and not flags.decoder:
        needed = f"{envs.QUANT_LINEAR.name}=1 and {envs.ATTENTION.name}=1"
        raise SetupError(f"In FP16, a model with hyper-connections needs {needed}.")
    if model.has_gdn_experts and not (flags.linear or engine.release.has_volta_kernels):
        raise SetupError(NO_EXPERTS)
    if engine.cards is not Cards.NONE and "FLASH" in (engine.attention_backend or ""):
        raise SetupError(
            f"The attention backend {engine.attention_backend} has no code for a V100. Drop the "
            f"option: {envs.ATTENTION.name}=1 brings Volta attention."
        )
    if engine.cache_type.startswith("fp8") and "num_attention_heads" in model.text:
        plan.attention(model.heads(engine))

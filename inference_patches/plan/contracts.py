"""Asks the operators' contracts about a model that is not loaded. Each gives a reason, or None."""

from collections.abc import Mapping

import torch

from inference_patches.formats.schemes import Scheme
from inference_patches.ops import (
    act_and_mul,
    attention,
    fused_add_rms_norm,
    gated_norm,
    gdn_core,
    moe,
)
from inference_patches.ops.hc import contract as hc
from inference_patches.plan.facts import EngineConfig, Heads, Model

CACHE_TYPES = {"auto": "FP16", "float16": "FP16", "fp8": "E4M3", "fp8_e4m3": "E4M3"}


def first(reasons: Mapping[str, object]) -> str | None:
    """The first reason whose condition holds."""
    return next((reason for reason, applies in reasons.items() if applies), None)


def _weight(engine: EngineConfig, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=engine.dtype, device="meta")


def of_attention(heads: Heads, engine: EngineConfig) -> str | None:
    if heads.cache_type not in CACHE_TYPES:
        return heads.oddity or f"the cache is {heads.cache_type}"
    return heads.oddity or attention.refusal(engine.dtype, heads.size, heads.kv_count)


def of_gated_norm(model: Model, engine: EngineConfig) -> str | None:
    weight = _weight(engine, model.text.linear_value_head_dim)
    return gated_norm.weight_refusal(weight, model.text.output_gate_type)


def of_recurrence(model: Model, engine: EngineConfig) -> str | None:
    text = model.text
    if (activation := text.hidden_act) not in ("silu", "swish"):
        return f"the convolution's activation is {activation}, not SiLU"
    convolution = getattr(torch, engine.convolution_type, engine.dtype)
    taps = _weight(engine, 1, text.linear_conv_kernel_dim)
    return gdn_core.refusal(
        gdn_core.Layer(taps, taps, taps),
        (convolution, getattr(torch, text.state_type(engine.state_type), convolution)),
        text.linear_key_head_dim,
        text.linear_value_head_dim,
    )


def of_decoder_layer(model: Model, engine: EngineConfig) -> str | None:
    """Its MLP and its norms."""
    if model.text.has_gdn_experts:
        if engine.flags.batch_invariant:  # experts' bits follow the size of the step
            return "its MLP is a mixture of experts"
    elif model.text.intermediate_size // engine.ranks % act_and_mul.UNIT:
        return f"a rank's MLP is not a multiple of {act_and_mul.UNIT} wide"
    return fused_add_rms_norm.weight_refusal(_weight(engine, model.text.hidden_size))


def of_dflash2(model: Model, engine: EngineConfig) -> str | None:
    text, ranks = model.text, engine.ranks
    settings, kv_heads = {**text.settings, **text.settings["dflash_config"]}, text.kv_heads
    extras = (
        *("attention_bias", "attention_sink_bias", "add_swa_attention_sink_bias"),
        *("attention_value_scale", "no_rope_layers", "has_own_lm_head"),
    )
    variants = {
        **{f"it sets {name}": settings.get(name) for name in extras},
        "its RoPE does not turn halves": not settings.get("is_neox_style", True),
        "its activation is not SiLU": settings.get("hidden_act", "silu") != "silu",
        f"its heads do not split {ranks} ways": text.num_attention_heads % ranks
        or (kv_heads % ranks and ranks % kv_heads),
        f"a rank's MLP is not a multiple of {act_and_mul.UNIT} wide": (
            text.intermediate_size % (ranks * act_and_mul.UNIT)
        ),
        "the model runs in pipeline stages": engine.stages > 1,
    }
    return (
        first(variants)
        or of_attention(model.heads(engine), engine)
        or fused_add_rms_norm.weight_refusal(_weight(engine, text.hidden_size))
    )


def of_experts(model: Model, engine: EngineConfig, scheme: Scheme) -> str | None:
    text, ranks = model.text, engine.ranks
    shared, width = text.shared_expert_intermediate_size, text.moe_intermediate_size
    variants = {
        "the model is not float16": engine.dtype != torch.float16,
        "LoRA is on": engine.has_lora,
        "expert or data parallelism is on": engine.spreads_experts,
        "their activation is not SiLU": text.hidden_act != "silu",
        f"a rank's shared expert is not a multiple of {act_and_mul.UNIT} wide": (
            shared <= 0 or shared % (ranks * act_and_mul.UNIT)
        ),
        f"{ranks} ranks would cut a group of {scheme.input_granule} {scheme.name} values": (
            ranks > 1 and width % (ranks * scheme.input_granule)
        ),
    }
    sizes = text.num_experts, text.num_experts_per_tok, text.hidden_size
    return first(variants) or moe.size_refusal(*sizes, width // ranks)


def _hyper_connection(model: Model, engine: EngineConfig) -> hc.Weights:
    width, lowrank = hc.STREAMS * model.text.hidden_size, model.text.hc_lowrank
    shapes = [width], [lowrank, width], [width, lowrank]
    norm, down, up = (_weight(engine, *shape) for shape in shapes)
    return hc.Weights(norm, down, up, eps=0)


def of_hyper_connections(model: Model, engine: EngineConfig) -> str | None:
    streams = model.text.hc_count
    variants = {
        f"the kernels take {hc.STREAMS} streams, not {streams}": streams != hc.STREAMS,
        "LoRA is on": engine.has_lora,
        "VLLM_BATCH_INVARIANT wants one kernel for every batch size": engine.is_vllm_invariant,
    }
    return first(variants) or hc.weight_refusal(_hyper_connection(model, engine))


def of_sharded_hyper_connections(model: Model, engine: EngineConfig) -> str | None:
    variants = {
        "sequence parallelism gives the ranks different tokens": engine.spreads_tokens,
        "a later pipeline stage would not learn of a lost rank": engine.stages > 1,
    }
    return hc.sharding_refusal(_hyper_connection(model, engine), engine.ranks) or first(variants)


def of_summing_hyper_connections(model: Model, engine: EngineConfig) -> str | None:
    return hc.summing_refusal(_hyper_connection(model, engine))

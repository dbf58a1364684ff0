"""Builds Flash-Next in FP16: vLLM's own model, with our attention and hyper-connections.

The patches go once vLLM builds it in the model's dtype, and has a registry for its attention.
"""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.models.qwen4_exp.common import ngram_embedding
from vllm.models.qwen4_exp.nvidia import model as vllm_model
from vllm.models.qwen4_exp.nvidia import mtp
from vllm.models.qwen4_exp.nvidia.hyperconnection import GatedResidual

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import hyper_connection
from inference_patches.hosts.vllm.models.sparse_attention import SparseAttention
from inference_patches.hosts.vllm.platform import peer_guard
from inference_patches.plan import Plan


def _in_fp16(settings: Any, **fields: Any) -> Any:
    return settings(**fields | {"params_dtype": torch.float16})


def _build_in_fp16() -> None:
    for module in (vllm_model, mtp):
        patching.wrap(module, "HyperConnectionConfig")(_in_fp16)
    patching.replace(vllm_model, "Qwen4ExpQSAAttention", SparseAttention, __name__)
    # Our attention keeps its cache's scales where any other does.
    patching.replace(vllm_model, "_remap_qsa_cache_scale_name", lambda name, _: name, __name__)


def _read_the_tables_format_from_its_tensors() -> None:
    @patching.wrap(ngram_embedding.Qwen4ExpPLEEmbeddingMethod, "from_quant_config")
    def as_stored(choose: Any, quant_config: Any, prefix: str, declared: Any = None) -> Any:
        layout = getattr(quant_config, "layout", None)
        if not (layout and (parts := layout.parts(f"{prefix}.shard_0"))):
            return choose(quant_config, prefix, declared)
        formats = {torch.float8_e4m3fn: "float8_e4m3fn", torch.uint8: "nvfp4"}
        return choose(None, prefix, formats.get(parts["weight"].dtype))


def before_load() -> None:
    _build_in_fp16()
    _read_the_tables_format_from_its_tensors()


def after_load(model: torch.nn.Module, plan: Plan) -> None:
    for module in model.modules():
        if isinstance(module, SparseAttention):
            module.finish(plan.engine.flags.fused_decode)


def route_hyper_connections(model: torch.nn.Module, plan: Plan) -> None:
    """`GatedResidual` is in no registry: its instances are rerouted once they are loaded."""
    summing = plan.all_reduce_in_hyper_connections
    sum_ranks = get_tp_group().all_reduce if summing else None
    for module in model.modules():
        if type(module) is GatedResidual:
            hyper_connection.route(
                module, plan.hyper_connections, peer_guard.open_channel(), sum_ranks
            )
        elif summing and isinstance(module, vllm_model.Qwen4ExpDecoderLayer):
            is_gdn = module.layer_type == "linear_attention"
            projection = module.linear_attn.out_proj if is_gdn else module.self_attn.o_proj
            projection.reduce_results = module.mlp.reduce_results = False
            module.routes_taken = {"all-reduce": summing}

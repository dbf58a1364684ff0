"""The plan that a server will follow, from the checkpoint's files and the command line."""

import os
from collections.abc import Sequence

import torch

from inference_patches.checkpoints import audit, selection
from inference_patches.checkpoints.files import Checkpoint
from inference_patches.checkpoints.layout import Layout
from inference_patches.checkpoints.selection import Selection
from inference_patches.checkpoints.tensor_parallel import working_sizes
from inference_patches.plan import Cards, EngineConfig, Model, Plan
from inference_patches.runtime.devices import VOLTA
from inference_patches.serving import arguments, launch
from inference_patches.serving.arguments import Options

_DTYPES = {"float": torch.float32, "float32": torch.float32, "bfloat16": torch.bfloat16}


def groups(given: Options) -> int:
    """Of tensor-parallel ranks."""
    return int(given.get("pipeline_parallel_size", 1) * given.get("data_parallel_size", 1))


def ranks(checkpoint: Checkpoint, layout: Layout, given: Options, cards: int) -> int:
    most = max(1, cards * given.get("nnodes", 1) // groups(given))
    sizes = (size for size in working_sizes(checkpoint.config, layout) if size.bit_count() == 1)
    return int(given.get("tensor_parallel_size") or max(size for size in sizes if size <= most))


def plan_of(checkpoint: Checkpoint, given: Options, gpus: Sequence[launch.Capability]) -> Plan:
    layout = audit.loaded_layout(checkpoint, Selection(draft=True))
    model = Model(
        checkpoint.text_config, layout, bool(checkpoint.config.get("tie_word_embeddings"))
    )
    engine = EngineConfig(
        launch.feature_flags(model.has_hyper_connections),
        Cards.NONE if not gpus else Cards.VOLTA if min(gpus) <= VOLTA else Cards.NEWER,
        ranks=given.get("tensor_parallel_size", 1),
        stages=given.get("pipeline_parallel_size", 1),
        dtype=_DTYPES.get(given.get("dtype", ""), torch.float16),
        cache_type=given.get("kv_cache_dtype", "auto"),
        convolution_type=given.get("mamba_cache_dtype", "auto"),
        state_type=given.get("mamba_ssm_cache_dtype", "auto"),
        attention_backend=arguments.attention_backend(given),
        speculation=selection.speculation_of(given).get("method"),
        has_lora=bool(given.get("enable_lora")),
        offloads_weights=bool(given.get("cpu_offload_gb") or given.get("offload_group_size")),
        spreads_experts=given.get("enable_expert_parallel")
        or given.get("data_parallel_size", 1) > 1,
        spreads_tokens=bool(given.get("enable_hc_sp")),
        is_vllm_invariant=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
    )
    return Plan(model, engine)

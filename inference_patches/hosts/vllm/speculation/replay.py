"""One GDN state a sequence, however many drafts. See docs/design/gdn.md.

vLLM would keep a state behind each draft, and copy the accepted one where a sequence moves to
another block. All of this goes once vLLM's own ReplaySSM covers GDN layers and takes our kernels.
"""

import functools
from typing import Any

from vllm.config import get_layers_from_vllm_config
from vllm.model_executor.layers.mamba import abstract
from vllm.v1.attention.backends import mamba_attn
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.mamba_utils import MambaSpecDecodeGPUContext

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers.gdn import RoutedGatedDeltaNet
from inference_patches.ops import gdn_core


def _replayed_layers(vllm_config: Any) -> dict[str, Any]:
    """The plan gives our recurrence to all of a model's GDN layers, or to none."""
    layers = get_layers_from_vllm_config(vllm_config, RoutedGatedDeltaNet).items()
    speculates = vllm_config.num_speculative_tokens
    return {name: layer for name, layer in layers if speculates and layer.has_our_core}


class _States:
    """Stands where vLLM keeps its ReplaySSM, so that it takes no state from a draft's block."""

    def __init__(self, layers: list[tuple[Any, Any]]) -> None:
        self._layers = layers  # each with its block tables

    @functools.cached_property
    def replay(self) -> gdn_core.Replay:
        """Made on use, or it would keep alive the cache in which vLLM only measures its graphs."""
        return gdn_core.Replay([layer.replayed(tables) for layer, tables in self._layers])

    def reset_new_slots(self, **slots: Any) -> None:
        """A fresh sequence reads nothing of its slot."""


def _blocks_for_drafts(count: Any, vllm_config: Any) -> Any:
    return 0 if _replayed_layers(vllm_config) else count(vllm_config)


def _initialize(initialize: Any, state: Any, kv_cache_config: Any, block_tables: Any) -> None:
    initialize(state, kv_cache_config, block_tables)
    layers = _replayed_layers(state.vllm_config)
    groups = zip(kv_cache_config.kv_cache_groups, block_tables.block_tables, strict=True)
    found = [
        (layers[name], tables.gpu)
        for group, tables in groups
        for name in group.layer_names
        if name in layers
    ]
    state.gdn_states = _States(found) if found else None
    if found and state.prefix_caching:
        state._mamba_ctx.replayssm = state.gdn_states


def _before_a_step(preprocess: Any, state: Any, batch: Any, *rest: Any) -> None:
    if state.gdn_states:
        columns = state._mamba_state_idx_gpu if state.prefix_caching else None
        accepted = gdn_core.Accepted(batch.idx_mapping, state.num_accepted_tokens_gpu, columns)
        state.gdn_states.replay(accepted)
    preprocess(state, batch, *rest)


def _at_a_blocks_end(
    postprocess: Any, context: Any, count: int, tokens: Any, columns: Any, lengths: Any, rows: Any
) -> None:
    """Before vLLM shifts the history, from which the state is made."""
    if isinstance(context.replayssm, _States):
        accepted = gdn_core.Accepted(rows, tokens, columns, lengths, context.block_size)
        context.replayssm.replay(accepted)
    postprocess(context, count, tokens, columns, lengths, rows)


def install() -> None:
    for module in (abstract, mamba_attn):
        patching.wrap(module, "get_mamba_num_speculative_blocks")(_blocks_for_drafts)
    patching.wrap(MambaHybridModelState, "initialize_kv_cache")(_initialize)
    patching.wrap(MambaHybridModelState, "preprocess_state")(_before_a_step)
    patching.wrap(MambaSpecDecodeGPUContext, "run_fused_postprocess_align")(_at_a_blocks_end)

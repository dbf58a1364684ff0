"""What a draft borrows from its target: the embedding, and the head or a smaller copy of it."""

import functools
from typing import Any

from vllm.model_executor.models.interfaces import LocalArgmaxMixin
from vllm.v1.worker.gpu.spec_decode.dflash import speculator as dflash
from vllm.v1.worker.gpu.spec_decode.eagle import utils as eagle
from vllm.v1.worker.gpu.spec_decode.mtp import speculator as mtp

from inference_patches.hosts.vllm import patching
from inference_patches.hosts.vllm.layers import linear


def _rounded_copy(head: Any, format: str) -> Any:
    """vLLM's own needs its compiled kernels, and a 16-bit head."""
    if linear.is_packed(head) and head.packed_format == format:
        return head
    copy = linear.with_own_parameters(head)
    linear.install_rounded(copy, linear.row_ranges(head), format)
    return copy


def _load_mtp(load: Any, target: Any, vllm_config: Any) -> Any:
    draft = load(target, vllm_config)
    if not hasattr(draft, "has_own_embed_tokens"):  # then vLLM keeps the table a second time
        draft.has_own_embed_tokens = False
        text_model = getattr(target, "language_model", target).model
        eagle.maybe_share_target_embed(draft, draft.model, text_model)
    if not hasattr(draft, "get_top_tokens"):  # with which the ranks gather no logits
        draft.get_top_tokens = functools.partial(LocalArgmaxMixin.get_top_tokens, draft)
    return draft


def _load_dflash(load: Any, target: Any, vllm_config: Any) -> Any:
    draft = load(target, vllm_config)
    if format := vllm_config.speculative_config.draft_lm_head_quantization:
        draft.lm_head = _rounded_copy(draft.lm_head, format)
    return draft


def install() -> None:
    """Until vLLM shares both for these drafts, and rounds a head with no compiled kernel."""
    patching.replace(eagle, "quantized_lm_head_copy", _rounded_copy, __name__)
    patching.wrap(mtp, "load_eagle_model")(_load_mtp)
    patching.wrap(dflash, "load_dflash_model")(_load_dflash)

"""Samples each row of a step as plain decoding would, and keeps the drafts that equal the tokens.

vLLM's noise depends only on the seed, the position and the token, so no draft changes the text.
"""

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from inference_patches.hosts.vllm import patching
from inference_patches.ops import drafts


def is_by_equality(vllm_config: Any) -> bool:
    """Unless an option of vLLM's asks for a rule of its own."""
    config = vllm_config.speculative_config
    rules = config.rejection_sample_method, config.draft_sample_method
    return rules == ("standard", "greedy") and vllm_config.watermark_config is None


def _verify(
    _: Any,
    verifier: Any,
    logits: torch.Tensor,
    draft_logits: None,
    inputs: torch.Tensor,
    positions: torch.Tensor,
    starts: torch.Tensor,
    requests: torch.Tensor,
    requests_on_cpu: Any,
    row_requests: torch.Tensor,
    *rest: Any,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    sampler = verifier.sampler
    tokens, processed = sampler.sample(
        logits, row_requests, requests, requests_on_cpu, positions, inputs, *rest
    )
    accepted, counts = drafts.accept(tokens, inputs, starts, 1 + verifier.num_speculative_steps)
    if trace := sampler.trace_replay_state:
        trace.apply_trace_to_verified(accepted, counts, inputs, starts, requests)
    return processed, accepted, counts


def install(vllm_config: Any, device: torch.device) -> None:
    """Until vLLM has such a `rejection_sample_method`."""
    drafts.prepare(device)
    if is_by_equality(vllm_config):
        patching.wrap(RejectionSampler, "_verify")(_verify)

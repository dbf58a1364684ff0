"""Our top-k and top-p in the place of vLLM's, which sorts the whole vocabulary.

Until vLLM has a registry for its sampler's operators.
"""

import functools
import sys

import torch
from vllm.v1.sample.ops import topk_topp_sampler

from inference_patches.hosts.vllm import patching
from inference_patches.ops import top_k_top_p
from inference_patches.ops.top_k_top_p import PerRow


@functools.cache
def install(device: torch.device) -> None:
    top_k_top_p.prepare(device)
    stock = topk_topp_sampler.apply_top_k_top_p
    # It would compile 72 variants of the kernel that ours replaces, which takes minutes.
    patching.replace(topk_topp_sampler, "register_top_k_top_p_warmups", lambda: None, __name__)

    def truncate(logits: torch.Tensor, k: PerRow, p: PerRow, **hints: bool) -> torch.Tensor:
        if k is None and p is None:
            return logits
        # vLLM's warm-up passes other dtypes than its steps do.
        k, p = (None if k is None else k.int()), (None if p is None else p.float())
        if top_k_top_p.refusal(logits, k, p):
            truncated: torch.Tensor = stock(logits, k, p, **hints)
            return truncated
        return top_k_top_p.truncate(logits, k, p)

    for name, module in list(sys.modules.items()):  # each sampler has imported the name
        if name.startswith("vllm.v1.") and vars(module).get("apply_top_k_top_p") is stock:
            patching.replace(module, "apply_top_k_top_p", truncate, __name__)

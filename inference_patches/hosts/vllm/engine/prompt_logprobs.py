"""Keeps a request for `prompt_logprobs` within the working memory that the plan counts."""

from vllm.v1.worker.gpu.sample import prompt_logprob

from inference_patches.hosts.vllm import patching

# vLLM takes 1024, whose logits are 1 GB in FP32 at Qwen's vocabulary, and more while ranks gather.
ROWS = 32


def install() -> None:
    """Until vLLM counts these logits when it sizes the cache."""
    patching.replace(prompt_logprob, "CHUNK_SIZE", ROWS, __name__)

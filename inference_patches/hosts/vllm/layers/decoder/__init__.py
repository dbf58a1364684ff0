"""Whole decoder layers on our own operators, fused or not. See docs/design/decoder.md."""

# Operators that read the step's batch, which vLLM must keep out of its piecewise graphs.
BATCH_OPERATORS = ("inference_patches::vllm_gdn_step", "inference_patches::vllm_gated_attention")

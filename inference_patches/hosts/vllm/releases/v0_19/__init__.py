"""vLLM 0.19, the last with compiled code for a V100."""

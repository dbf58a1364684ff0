"""FP8 and NVFP4 inference on V100s, as a plugin for stock vLLM."""

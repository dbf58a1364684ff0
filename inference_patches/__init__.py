"""FP8, NVFP4 and INT4 inference on V100s, as a plugin for stock vLLM."""

"""From a checkpoint's files to vLLM's parameters."""

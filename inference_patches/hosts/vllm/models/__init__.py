"""A family's own parts: Qwen3.5, Flash-Next and DFlash2."""

"""What changes vLLM's processes, its scheduler's steps and its reading of options."""

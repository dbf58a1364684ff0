"""What differs between the releases of vLLM."""

"""Our operators in the place of vLLM's layers."""

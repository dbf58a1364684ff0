"""vLLM 0.35 on Volta: its Python, and none of its compiled libraries. Import-safe."""

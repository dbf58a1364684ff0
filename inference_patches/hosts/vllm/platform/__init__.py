"""Volta and the CPU, and what stands in for vLLM's compiled libraries and a later torch."""

"""Whole checkpoints: what their configs allow, and a writer of random ones."""

"""Writes checkpoints of random or rounded weights: the demos, and the twins that `bench` serves."""

"""Writes checkpoints of random or rounded weights: the demos, and the proxies for `bench`."""

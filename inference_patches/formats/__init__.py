"""Checkpoint tensors to one packed weight type, and back."""

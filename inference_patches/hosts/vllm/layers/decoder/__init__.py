"""Whole decoder layers on our own operators, fused or not. See docs/design/decoder.md."""

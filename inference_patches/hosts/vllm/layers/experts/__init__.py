"""Qwen's mixture of experts on our kernels. See docs/design/moe.md."""

"""Qwen's mixture of experts on our kernels, in both releases. See docs/design/moe.md."""

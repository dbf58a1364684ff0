"""What the scheduler and the doctor agree on. See docs/design/prefix-cache.md."""

_MOST_TOKENS_APART = 4096


def state_interval(block_tokens: int) -> int:
    """The tokens from one kept GDN state to the next."""
    return max(1, _MOST_TOKENS_APART // block_tokens) * block_tokens

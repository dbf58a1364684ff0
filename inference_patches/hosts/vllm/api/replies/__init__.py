"""Reads what the model writes as a thought, an answer and calls. See docs/design/replies.md."""

"""The chat page: its files, and the rendering of its Markdown. docs/chat.md has the user's side."""

from pathlib import Path

STATIC = Path(__file__).with_name("static")

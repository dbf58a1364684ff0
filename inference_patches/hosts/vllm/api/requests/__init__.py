"""Normalizes what clients send into what vLLM and the model take. See docs/clients.md.

A client sends its whole history with each turn, so one refused message would end a conversation.
What the model cannot take becomes a note to it. Only what is malformed is refused.
"""

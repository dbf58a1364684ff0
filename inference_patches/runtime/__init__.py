"""The compiled module, the cards it runs on, and their shared scratch memory."""

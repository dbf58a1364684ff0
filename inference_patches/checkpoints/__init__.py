"""Reads a checkpoint's config and headers, checks them, and counts what they will take."""

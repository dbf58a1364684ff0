"""The only code that imports an inference server."""

"""One operator a module: its contract, its torch op and its PyTorch reference."""

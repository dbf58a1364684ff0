"""A vLLM platform for machines with no GPU: the CUDA wheel, with PyTorch for its kernels."""

"""What lets tensor-parallel ranks write to each other's memory."""

"""What runs before and beside vLLM: arguments, the doctor, the launch."""

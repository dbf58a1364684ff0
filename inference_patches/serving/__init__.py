"""What runs before and beside vLLM: arguments, the choice of release, the doctor, the launch."""

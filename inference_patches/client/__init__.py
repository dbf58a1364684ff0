"""What talks to a running server. It imports no torch, so that its commands start at once."""

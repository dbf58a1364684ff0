"""What speculative decoding needs beside a drafter's model."""

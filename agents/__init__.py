"""What is built on the public API alone."""

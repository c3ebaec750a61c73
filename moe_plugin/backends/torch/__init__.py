"""The `torch` backend, which runs anywhere."""

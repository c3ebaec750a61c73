"""What `--mode` chooses among. Each has a `race`."""

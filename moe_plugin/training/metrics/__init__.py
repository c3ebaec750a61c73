"""What a run measures and reports, and charts of it."""

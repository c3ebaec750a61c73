"""The GPU check: its parts, and what runs them."""

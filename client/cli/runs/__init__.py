"""The commands that start, list and cancel runs."""

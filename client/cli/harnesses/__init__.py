"""The commands that register harnesses and bind them into agents."""

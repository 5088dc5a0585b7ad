"""The commands that import and build images."""

"""Builds: from a git repository or a folder to a pinned image."""

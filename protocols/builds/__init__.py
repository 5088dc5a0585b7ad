"""The rules of a build that need no I/O."""

"""The commands that run a project's round checks."""

"""Shared types and the rules of each protocol. Nothing here does I/O."""

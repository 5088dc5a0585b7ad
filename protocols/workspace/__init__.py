"""Folders as projects: what is ignored, how two differ, and how they are kept alike."""

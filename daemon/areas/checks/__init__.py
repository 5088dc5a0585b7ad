"""Running one checker: its inputs, its program, and what it leaves behind."""

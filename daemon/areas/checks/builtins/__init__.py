"""The builtin checkers. These are guest programs: they run only inside a sandbox."""

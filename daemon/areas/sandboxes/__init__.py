"""Kept sandboxes: a writable machine that lasts from call to call, and can be paused."""

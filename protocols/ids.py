"""Identifiers: a prefix that names the noun, the time, and 80 random bits."""

import secrets
import time


def new_id(prefix: str) -> str:
    # Time first, so that new rows land at the end of each index however large it is.
    return f"{prefix}_{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"

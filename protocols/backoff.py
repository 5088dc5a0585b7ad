"""How long to pause before trying again, when the host has failed."""

FIRST_SECONDS = 0.25
LONGEST_SECONDS = 10.0
#: A try that was costly, such as one that filled the disk, is followed by a pause this many times as long.
COST_FACTOR = 10
LONGEST_COSTLY_SECONDS = 600.0


def next_pause(last_pause: float, try_seconds: float = 0) -> float:
    """Return the next pause, which doubles up to a limit. Pass 0 as `last_pause` after the first failure."""
    doubled = min(max(2 * last_pause, FIRST_SECONDS), LONGEST_SECONDS)
    return max(doubled, min(COST_FACTOR * try_seconds, LONGEST_COSTLY_SECONDS))

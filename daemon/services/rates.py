"""A token bucket, with time passed in."""

import math
from dataclasses import dataclass

#: A caller that was idle may send this many seconds' worth at once.
BURST_SECONDS = 2


@dataclass(slots=True)
class Bucket:
    level: float = math.inf
    at: float = 0

    def take(self, rate: float, now: float) -> float:
        """Take a token. Return 0 if the request may pass, or else the seconds until one may."""
        self.level = min(max(1, rate * BURST_SECONDS), self.level + (now - self.at) * rate)
        self.at = now
        if self.level < 1:
            return (1 - self.level) / rate
        self.level -= 1
        return 0

"""Times commands for peers.py. Each input line is `[argv, at_once, seconds]`; each reply is `[count, seconds]`."""

import itertools
import json
import os
import sys
import time

NAMES = itertools.count()


def repeat(argv: list[str], at_once: int, seconds: float) -> tuple[int, float]:
    def spawn() -> None:
        words = [f"c{next(NAMES)}" if word == "NAME" else word for word in argv]
        # A file of its own for each stream: a runtime changes their owner.
        streams = [
            (os.POSIX_SPAWN_OPEN, fd, "output", os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            for fd in range(3)
        ]
        os.posix_spawnp(words[0], words, os.environ, file_actions=streams)

    began, count = time.perf_counter(), 0
    for _ in range(at_once):
        spawn()
    while at_once:
        if os.wait()[1]:
            with open("output") as output:
                sys.exit(f"{argv} failed: {output.read()}")
        count += 1
        if time.perf_counter() < began + seconds:
            spawn()
        else:
            at_once -= 1
    return count, time.perf_counter() - began


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(repeat(*json.loads(line))), flush=True)

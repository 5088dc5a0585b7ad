"""The process in which tenants' schemas are applied: one JSON line in, one out, until stdin closes."""

import json
import resource
import signal
import sys

from pinfold.protocols.schemas import Unusable, violations


def main(cpu_seconds: float, memory_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for line in sys.stdin.buffer:
        # Unhandled, SIGPROF kills: that stops a regular expression too, and needs no living daemon.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        answer: list[str] | str
        try:
            answer = violations(*json.loads(line))
        except Unusable as fault:
            answer = str(fault)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))

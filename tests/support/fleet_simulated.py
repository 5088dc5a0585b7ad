"""Workers on the real NATS link that start no sandbox, and say at once that each command has exited 0.

They cost so little that a machine with two cores can find out what the daemon itself can take.
"""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import trio
from msgspec.structs import replace

from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.worker.facts import Chunk, Statistics
from tests.support.daemon import eventually
from tests.support.scripted_worker import INFO, scripted_worker

ANSWERS = {
    "info": replace(INFO, vcpu=256, memory_mb=1 << 20),
    "statistics": Statistics(),
    "create": True,
    "put": None,
    "spawn": True,
    "read": Chunk(b"", Exit(Ending.EXITED, exit_code=0)),
}


@contextmanager
def simulated_workers(operator, count):
    """They are in one process of their own, and are ready within the block."""
    joins = [operator.workers.add({"name": f"simulated-{number}"}).join for number in range(count)]
    command, checkout = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, cwd=checkout) as process:
        try:
            process.stdin.write(" ".join(joins) + "\n")
            process.stdin.flush()
            eventually(lambda: all(worker.state == "ready" for worker in operator.workers.list().items))
            yield
        finally:
            process.kill()


async def _serve(join):
    async with scripted_worker(JoinToken.decode(join), answers=ANSWERS) as worker:
        while True:
            await worker.next_call("destroy")


async def _main():
    async with trio.open_nursery() as nursery:
        for join in input().split():
            nursery.start_soon(_serve, join)
        await trio.lowlevel.wait_readable(sys.stdin)
        nursery.cancel_scope.cancel()


if __name__ == "__main__":
    trio.run(_main)

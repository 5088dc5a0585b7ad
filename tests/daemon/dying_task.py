"""`pinfold`, in which one method runs until SIGUSR1 and then raises or returns. No input can cause that."""

import os
import pkgutil
import signal
import sys

import trio

from pinfold.cli import main

owner, _, name = os.environ["DYING_METHOD"].rpartition(".")
original = getattr(pkgutil.resolve_name(owner), name)


async def dying(*arguments):
    with trio.open_signal_receiver(signal.SIGUSR1) as signals:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(original, *arguments)
            print("armed", file=sys.stderr, flush=True)
            await anext(signals)
            if os.environ["DEATH"] == "raises":
                raise RuntimeError("a planted fault")
            nursery.cancel_scope.cancel()


setattr(pkgutil.resolve_name(owner), name, dying)
sys.exit(main())

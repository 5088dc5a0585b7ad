"""The signals that steer the daemon. None may kill it while it restarts, since its guests would be left behind."""

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import trio

RESTART = signal.SIGUSR2
#: An essential task raises this in its own process.
FAILURE = signal.SIGUSR1
_FROM_OUTSIDE = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, RESTART)


@contextmanager
def open_receiver() -> Iterator[AsyncIterator[int]]:
    """Receive the daemon's signals. On exit they are blocked, so unread or later ones wait through an exec.

    A thread or a child would inherit the block, so start those only inside.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_OUTSIDE)
    # trio puts these handlers back. Other threads block nothing, so what they catch is passed to this one.
    for number in _FROM_OUTSIDE:
        signal.signal(number, lambda caught, _: signal.raise_signal(caught))
    # One daemon's failure is not the next one's.
    signal.signal(FAILURE, lambda *_: None)
    with trio.open_signal_receiver(*_FROM_OUTSIDE, FAILURE) as received:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _FROM_OUTSIDE)
        try:
            yield received
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, _FROM_OUTSIDE)

"""A listener on a sandbox's own loopback, which is the guest's only way out."""

import socket
from concurrent.futures import ThreadPoolExecutor

from pinfold.isolation.linux import syscalls

#: npm opens many connections at once.
BACKLOG = 256


def listen_inside(pidfd: int, port: int) -> socket.socket:
    """Listen in the network namespace of a process. Blocks."""

    def inside() -> socket.socket:
        syscalls.setns(pidfd, syscalls.CLONE_NEWNET)
        return socket.create_server(("127.0.0.1", port), backlog=BACKLOG)

    # A thread cannot come back from that namespace, so it must not be one that trio would use again.
    with ThreadPoolExecutor(1) as throwaway:
        return throwaway.submit(inside).result()

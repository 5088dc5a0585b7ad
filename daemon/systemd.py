"""What systemd hands the daemon, and what it expects back. Each call does nothing outside systemd.

The wire formats are those of sd_listen_fds(3), sd_notify(3) and sd_watchdog_enabled(3).
"""

import fcntl
import logging
import os
import socket

import trio

FIRST_LISTEN_FD = 3
# One late ping must not get a healthy daemon killed.
PINGS_PER_DEADLINE = 3

log = logging.getLogger(__name__)


def listen_fds() -> list[socket.socket]:
    """Take the sockets of a socket unit. No later call and no child process sees them."""
    pid = os.environ.pop("LISTEN_PID", None)
    count = os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if pid != str(os.getpid()):
        return []
    listeners = [socket.socket(fileno=FIRST_LISTEN_FD + index) for index in range(int(count))]
    for listener in listeners:
        listener.set_inheritable(False)
    return listeners


def pass_on(sockets: list[socket.socket]) -> dict[str, str]:
    """Leave sockets for `listen_fds` in the program that this process is about to become, as systemd would.

    It overwrites the lowest descriptors, so nothing but the exec may follow. Gives what to add to the environment.
    """
    above = FIRST_LISTEN_FD + len(sockets)
    for index, fd in enumerate([fcntl.fcntl(sock, fcntl.F_DUPFD_CLOEXEC, above) for sock in sockets]):
        os.dup2(fd, FIRST_LISTEN_FD + index)
    return {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": str(len(sockets))}


def notify(state: str) -> None:
    """Tell systemd a state, such as `READY=1`. Never blocks and never raises."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, address)
    except OSError as error:
        log.warning("could not send %s to systemd: %s", state, error)


async def watchdog() -> None:
    """Ping until cancelled, or return at once if the unit has no watchdog.

    The pings come from the event loop on purpose: a blocked loop is the fault to detect.
    """
    deadline_seconds = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6
    ours = str(os.getpid())
    if not deadline_seconds or os.environ.get("WATCHDOG_PID", ours) != ours:
        return
    while True:
        notify("WATCHDOG=1")
        await trio.sleep(deadline_seconds / PINGS_PER_DEADLINE)

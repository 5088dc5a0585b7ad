"""What systemd hands the daemon, and what it expects back. Each call does nothing outside systemd.

The wire formats are those of sd_listen_fds(3), sd_notify(3) and sd_watchdog_enabled(3). The supervisor stands
between the two, and is to the daemon what systemd is to it.
"""

import fcntl
import logging
import os
import socket

FIRST_LISTEN_FD = 3
#: Names a socket to the supervisor. Unlike an address, no other account can write to it.
SUPERVISOR_FD = "PINFOLD_SUPERVISOR_FD"
#: This keeps the descriptor clear of those that `pass_on` overwrites.
LOWEST_SUPERVISOR_FD = 256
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

    It overwrites the lowest descriptors, so nothing but the exec may follow. It returns the variables to add to the
    environment.
    """
    above = FIRST_LISTEN_FD + len(sockets)
    for index, fd in enumerate([fcntl.fcntl(sock, fcntl.F_DUPFD_CLOEXEC, above) for sock in sockets]):
        os.dup2(fd, FIRST_LISTEN_FD + index)
    return {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": str(len(sockets))}


def supervised(channel: socket.socket) -> dict[str, str]:
    """In a new child of the supervisor, the environment for a daemon whose `notify` goes to `channel`."""
    kept = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    if kept.get("WATCHDOG_PID") == str(os.getppid()):
        kept["WATCHDOG_PID"] = str(os.getpid())
    return kept | {SUPERVISOR_FD: str(fcntl.fcntl(channel, fcntl.F_DUPFD, LOWEST_SUPERVISOR_FD))}


def notify(state: str) -> None:
    """Tell systemd, or the supervisor, a state such as `READY=1`. Never blocks and never raises."""
    try:
        if address := os.environ.get("NOTIFY_SOCKET"):
            address = "\0" + address[1:] if address.startswith("@") else address
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(state.encode(), socket.MSG_DONTWAIT, address)
        elif fd := os.environ.get(SUPERVISOR_FD):
            os.write(int(fd), state.encode())
    except OSError as error:
        log.warning("could not send %s to systemd: %s", state, error)


def watchdog_seconds() -> float:
    """How long this process may go without a ping. 0 if it has no watchdog."""
    ours = str(os.getpid())
    return int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 * (os.environ.get("WATCHDOG_PID", ours) == ours)


async def watchdog() -> None:
    """Ping until cancelled, or return at once if the unit has no watchdog.

    The pings come from the event loop on purpose: a blocked loop is the fault to detect.
    """
    import trio  # Imported here, since the supervisor does without it.

    while seconds := watchdog_seconds():
        notify("WATCHDOG=1")
        await trio.sleep(seconds / PINGS_PER_DEADLINE)

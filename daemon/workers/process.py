"""The process of the worker on this host. It runs in a session of its own, and outlives the daemon that starts it.

    worker.lock    locked while a worker lives, and holds its pid
    worker.sock    where it listens
    worker.log     why it refused to start, or crashed

Only whoever holds the state directory's lock may start or stop it.
"""

import fcntl
import hashlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

#: A start may first have to delete what a crash left.
START_SECONDS = 300
#: A worker that misses this many pings in a row is hung. Pings are counted, not timed, so that the worker is not blamed
#: for a pause of whatever pings it.
PING_SECONDS, MAX_MISSED_PINGS = 5, 12
#: How long a worker has to end its guests and remove their files. Then it is killed, and the next worker removes what
#: is left.
STOP_SECONDS = 30
POLL_SECONDS = 0.01
#: The end of its log is enough to say why it stopped.
MAX_REASON_BYTES = 4000
#: The worker's exit status when the host is unfit.
REFUSED = 2


@dataclass(frozen=True, slots=True)
class WorkerOptions:
    """What a worker is started with, and keeps for life."""

    blobs: Path
    images: Path
    cache: Path
    scratch: Path
    runtime: str
    min_free_mb: int

    @property
    def stamp(self) -> str:
        """Return a hash that changes with the options, and when Pinfold is installed again."""
        return hashlib.sha256(f"{self!r} {os.stat(__file__).st_mtime_ns}".encode()).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class RemoteOptions:
    """What a worker on a host with no daemon is started with."""

    cache: Path
    scratch: Path
    runtime: str
    min_free_mb: int
    cache_mb: int


class WorkerProcess:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = folder / "worker.lock"
        self._log = folder / "worker.log"
        self._child: subprocess.Popen[bytes] | None = None

    @contextmanager
    def _socket_path(self) -> Iterator[str]:
        """Yield a short path to the socket. It may have at most 107 bytes, and the state directory's may be longer."""
        folder = os.open(self._folder, os.O_PATH)
        try:
            yield f"/proc/self/fd/{folder}/worker.sock"
        finally:
            os.close(folder)

    @contextmanager
    def _try_lock(self) -> Iterator[int | None]:
        """Try to take the worker's lock. Yield its descriptor, or None if a worker holds it."""
        fd = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                free = False
            else:
                free = True
            yield fd if free else None
        finally:
            os.close(fd)

    def start(self, options: WorkerOptions) -> None:
        """Start a worker, unless one is running. It can be connected to at once, and answers when it is ready."""
        with self._try_lock() as lock:
            if lock is None:
                return
            os.ftruncate(lock, 0)
            with socket.socket(socket.AF_UNIX) as listener, self._log.open("wb") as log:
                with self._socket_path() as path:
                    Path(path).unlink(missing_ok=True)
                    listener.bind(path)
                    # Whoever can connect can run anything as the account.
                    os.chmod(path, 0o600)
                listener.listen()
                given = asdict(options) | {"stamp": options.stamp, "socket_fd": listener.fileno()}
                streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
                self._launch("pinfold.isolation.worker", given, lock, listener.fileno(), **streams)

    def start_remote(self, options: RemoteOptions) -> subprocess.Popen[bytes]:
        """Start a remote worker. None may be running.

        It reads a line of secrets from stdin, copies the rest to stdout, and stops when stdin closes.
        """
        with self._try_lock() as lock:
            assert lock is not None
            os.ftruncate(lock, 0)
            module = "pinfold.isolation.worker.remote_process"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
            return self._launch(module, asdict(options), lock, **pipes)

    def _launch(
        self, module: str, given: dict[str, Any], lock: int, *fds: int, **streams: Any
    ) -> subprocess.Popen[bytes]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in (given | {"lock_fd": lock}).items()]
        self._child = child = subprocess.Popen(
            [sys.executable, "-P", "-m", module, *flags],
            pass_fds=(lock, *fds),
            start_new_session=True,
            env={k: v for k, v in os.environ.items() if k not in ("NOTIFY_SOCKET", "JOURNAL_STREAM")},
            **streams,
        )
        os.pwrite(lock, b"%d\n" % child.pid, 0)
        return child

    def connect(self) -> socket.socket:
        """Connect to the worker's socket. Raises OSError."""
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            with self._socket_path() as path:
                sock.connect(path)
        except OSError:
            sock.close()
            raise
        return sock

    def _pid(self) -> int | None:
        while True:
            with self._try_lock() as lock:
                if lock is not None:
                    return None
            # It is empty for a moment, if the daemon that started the worker died just then.
            if text := self._lock.read_text():
                return int(text)
            time.sleep(POLL_SECONDS)

    def stop(self, *, at_once: bool = False) -> int | None:
        """Stop the worker, and block until it is gone. Return its exit status, if this daemon started it."""
        while (pid := self._pid()) is not None:
            with suppress(ProcessLookupError), open(os.pidfd_open(pid), "rb", buffering=0) as pidfd:
                # Only now is it sure that the pid has not gone to another process.
                if self._pid() == pid:
                    signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL if at_once else signal.SIGTERM)
                    exited = select.poll()
                    exited.register(pidfd)
                    at_once = not exited.poll(STOP_SECONDS * 1000)
            time.sleep(POLL_SECONDS)
        child, self._child = self._child, None
        if child:
            return child.wait()
        # A daemon that replaced another in the same process has that one's child.
        with suppress(ChildProcessError, ValueError):
            os.waitpid(int(self._lock.read_text()), os.WNOHANG)
        return None

    def last_words(self) -> str:
        with suppress(FileNotFoundError):
            return self._log.read_bytes()[-MAX_REASON_BYTES:].decode(errors="replace").strip()
        return ""

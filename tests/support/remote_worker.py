"""Real workers as other hosts have them: `pinfold worker run`, with its own state, joined over real NATS."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from pinfold.daemon.workers.remote import RemoteWorker
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.specs import Settings
from tests.support.daemon import LAUNCHER, WORKER_ACCOUNTS, Account
from tests.support.nats import Nats
from tests.support.real_worker import FOREVER, busybox, until


class WorkerHost:
    """Runs unprivileged, as `account`. `prefix` goes before its command, while that is still root's."""

    def __init__(self, join, *arguments, prefix=(), account=WORKER_ACCOUNTS[0]):
        # Not /tmp, which may be memory.
        self.folder = Path(tempfile.mkdtemp(prefix="pinfold-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.state_dir = self.folder / "state"
        self.account = Account(name=account)
        self.state_dir.mkdir()
        self.account.give(self.state_dir)
        (self.folder / "join").write_text(join)
        run = (
            "worker",
            "run",
            "--join-file",
            self.folder / "join",
            "--state-dir",
            self.state_dir,
            *arguments,
        )
        self._command = [*prefix, *self.account.command(LAUNCHER, *run)]
        self.process = None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd="/"
            )
        return self

    def log(self):
        return (self.folder / "log").read_text()

    def worker_pid(self):
        """Of the process that `worker run` keeps alive."""
        return int((self.state_dir / "worker.lock").read_text())

    def signal(self, number):
        os.kill(self.worker_pid(), number)

    def kill(self):
        """Both processes, as when the host loses power."""
        self.process.send_signal(signal.SIGSTOP)
        with suppress(ProcessLookupError, ValueError, FileNotFoundError):
            self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process and self.process.poll() is None:
            with suppress(ProcessLookupError, ValueError, FileNotFoundError):
                self.signal(signal.SIGCONT)
            self.process.terminate()
        return self.process and self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self.account.close()
        shutil.rmtree(self.folder)


class NatsWorker:
    """As `RealWorker`, but over NATS. The tests are its daemon, and `remote` is the latest one's end of the link."""

    def __init__(self, *arguments, nodes=1):
        with ExitStack() as stack:
            self.nats = stack.enter_context(Nats(nodes))
            self.enrolled = self.nats.enrol()
            self.host = stack.enter_context(WorkerHost(self.enrolled.worker.encode(), *arguments))
            self.blobs = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
            self._stack = stack.pop_all()
        self.epochs = itertools.count(1)
        self.add_image(busybox())

    def add_blob(self, content):
        (self.blobs / digest_of(content).removeprefix("sha256:")).write_bytes(content)
        return digest_of(content)

    def add_image(self, image):
        for digest in image.blobs:
            self.add_blob(image.read(digest))
        return self.add_blob(image.manifest)

    async def until(self, look):
        async def found():
            assert self.host.process.poll() is None, self.host.log()
            return look()

        return await until(found)

    async def replace(self):
        """Kill the worker's process, and wait for the next."""
        before = self.remote.id()
        self.host.signal(signal.SIGKILL)
        await self.until(lambda: self.remote.id() not in (None, before))

    @asynccontextmanager
    async def daemon(self, lease_seconds=FOREVER):
        """As a new daemon would connect. It destroys nothing."""
        access, settings = self.enrolled.daemon, Settings(lease_seconds)
        self.remote = RemoteWorker(
            "w", access, next(self.epochs), settings, blobs=self.blobs, images=self.blobs
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.remote.run)
            await self.until(self.remote.id)
            yield self.remote.client
            nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def connected(self, lease_seconds=FOREVER):
        """A client. Afterwards every sandbox is destroyed, and the worker must not have failed or been dropped."""
        async with self.daemon(lease_seconds) as client:
            try:
                yield client
            finally:
                with trio.move_on_after(30, shield=True):
                    for status in await client.renew([]):
                        client.destroy(status.id)
                    await client.info()
            assert self.remote.trouble is None
        assert "Traceback" not in self.host.log()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

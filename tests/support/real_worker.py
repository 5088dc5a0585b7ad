"""A real worker for tests: its own process, folders and, if need be, account. Its image is busybox.

A small keeper process does for it what `pinfold serve` does: it takes over a cgroup, and starts a worker for
each line that it reads. The tests then talk to the worker's socket themselves.
"""

import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from pathlib import Path

import trio

from pinfold.daemon.workers.client import WorkerClient
from pinfold.daemon.workers.connection import Connection, WorkerGone
from pinfold.daemon.workers.process import WorkerProcess
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import Shape
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.interface import CHUNK_BYTES
from pinfold.protocols.worker.specs import Output, ProcessSpec, SandboxSpec, Scratch, Settings
from tests.support.daemon import Account
from tests.support.images import entry, pack, tar

SHAPE = Shape("test", vcpu=1, memory_mb=128, disk_mb=64)
#: Longer than any test may take.
FOREVER = 3600

_KEEPER = """
import sys
from pathlib import Path
from pinfold.daemon.workers.process import WorkerOptions, WorkerProcess
from pinfold.isolation.linux import bootstrap, hierarchy

hierarchy.take_over()
state, runtime, min_free_mb = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
folders = state.parent / "blobs", state.parent / "blobs", state / "cache", state / "scratch"
process = WorkerProcess(state)
for _ in sys.stdin:
    process.stop()
    process.start(WorkerOptions(*folders, runtime, min_free_mb))
    print(flush=True)
process.stop()
bootstrap.reset(*folders[2:])
"""


@cache
def busybox():
    program = shutil.which("busybox")
    names = subprocess.run([program, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = [entry(f"bin/{n}", type=tarfile.SYMTYPE, linkname="busybox") for n in names if n != "busybox"]
    layer = tar(entry("bin/busybox", Path(program).read_bytes()), *links)
    return pack(base=None, layers=[layer], compression="")


def sandbox_spec(*mounts, **fields):
    """It has `/tmp`, and these mounts."""
    defaults = {"tenant": "tenant", "image": busybox().digest, "shape": SHAPE}
    return SandboxSpec(mounts=(Scratch("/tmp"), *mounts), **defaults | fields)


def sh(script, **fields):
    defaults = {"argv": ("sh", "-c", script), "env": {}, "cwd": "/tmp", "wall_seconds": FOREVER}
    return ProcessSpec(**defaults | fields)


async def create(worker, *mounts, **fields):
    return await worker.create(new_id("run"), sandbox_spec(*mounts, **fields))


async def spawn(box, script, **fields):
    return await box.spawn(new_id("cmd"), sh(script, **fields))


async def read(process, offset=0, output=Output.STDOUT):
    """The next output, of which none is dropped."""
    return await process.read(output, offset, CHUNK_BYTES, 0, 0)


async def finish(process, output=Output.STDOUT):
    """All of a stream, and the ending."""
    data = b""
    while True:
        chunk = await read(process, len(data), output)
        data += chunk.data
        if chunk.exit:
            return data, chunk.exit


async def run(box, script, **fields):
    """What a script prints. It must succeed."""
    data, exit = await finish(await spawn(box, script, **fields))
    assert exit.exit_code == 0, (exit, data)
    return data


async def until(look):
    """The first true value that the async `look` gives."""
    with trio.fail_after(120):
        while not (found := await look()):
            await trio.sleep(0.05)
    return found


class RealWorker:
    """Runs unprivileged. A test uses it inside `async with worker.connected() as client`."""

    def __init__(self, runtime="crun", min_free_mb=0):
        # Not /tmp, which may be memory.
        self.folder = Path(tempfile.mkdtemp(prefix="pinfold-test-", dir="/var/tmp"))
        self.folder.chmod(0o755)
        self.state = self.folder / "state"
        self.account = Account()
        self.epochs = itertools.count(1)
        self.process = WorkerProcess(self.state)
        for folder in (self.state, self.folder / "blobs"):
            folder.mkdir()
            self.account.give(folder)
        self.add_image(busybox())
        self._keeper = subprocess.Popen(
            self.account.command(sys.executable, "-P", "-c", _KEEPER, self.state, runtime, min_free_mb),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd="/",
        )

    def add_blob(self, content):
        (self.folder / "blobs" / digest_of(content).removeprefix("sha256:")).write_bytes(content)
        return digest_of(content)

    def add_image(self, image):
        for digest in image.blobs:
            self.add_blob(image.read(digest))
        return self.add_blob(image.manifest)

    @property
    def pid(self):
        return int((self.state / "worker.lock").read_text())

    def start(self):
        """In place of the worker that is running, if one is."""
        self._keeper.stdin.write(b"\n")
        assert self._keeper.stdout.readline(), "the worker's keeper has died"

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    async def connect(self, nursery, client=None):
        """As a new daemon would. Gives a client, and starts a worker if there is none: an idle one leaves."""

        async def carry(task_status):
            with self.process.connect() as sock:
                connection = Connection.over(sock)
                await connection.greet(next(self.epochs))
                task_status.started(connection)
                await connection.run()

        try:
            connection = await nursery.start(carry)
        except (OSError, WorkerGone):
            self.start()
            try:
                connection = await nursery.start(carry)
            except (OSError, WorkerGone):
                raise AssertionError(self.process.last_words()) from None
        client = client or WorkerClient()
        client.use(connection)
        return client

    @asynccontextmanager
    async def connected(self):
        """A client. Afterwards every sandbox is destroyed, and the worker must have logged no fault."""
        async with trio.open_nursery() as nursery:
            client = await self.connect(nursery)
            await client.configure(Settings(lease_seconds=FOREVER))
            try:
                yield client
            finally:
                with trio.CancelScope(shield=True):
                    await self._tidy()
            nursery.cancel_scope.cancel()

    async def _tidy(self):
        async with trio.open_nursery() as nursery:
            client, records = await self.connect(nursery), []

            async def take_logs():
                while True:
                    records.extend(await client.logs())

            nursery.start_soon(take_logs)
            for status in await client.renew([]):
                client.destroy(status.id)
            await client.info()
            nursery.cancel_scope.cancel()
        assert not [record for record in records if record.level >= logging.ERROR]
        assert not self.process.last_words()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._keeper.communicate()
        self.account.close()
        shutil.rmtree(self.folder)


@contextmanager
def patched_python(code):
    """A folder for PYTHONPATH, with which any account's Python runs `code` first."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "sitecustomize.py").write_text(code)
        yield folder

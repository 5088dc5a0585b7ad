"""The file tool's stream: a socket that a local worker hands over, or calls to one on another host."""

import errno
import math
import os
from contextlib import suppress

import pytest

from pinfold.isolation.net.pairs import PairEnd
from pinfold.protocols.ids import new_id
from pinfold.protocols.worker.errors import SandboxLost, StreamBroken
from pinfold.protocols.worker.interface import CHUNK_BYTES
from pinfold.protocols.worker.specs import DEV_MOUNTS, ProcessSpec, SandboxSpec, SecurityProfile
from tests.support.real_worker import SHAPE, RealWorker, busybox, digest_of
from tests.support.remote_worker import NatsWorker


@pytest.fixture(scope="module", params=["local", "nats"])
def real(request):
    with (NatsWorker if request.param == "nats" else RealWorker)() as own:
        yield own


async def start(box, *argv):
    process = await box.spawn(name := new_id("fil"), ProcessSpec(argv, {}, "/", math.inf, file_tool=True))
    return process, await box.stdio(name)


async def send(stream, piece, times):
    for _ in range(times):
        await stream.send(piece)


async def rest_of(stream):
    pieces = []
    while data := await stream.receive():
        pieces.append(data)
    stream.close()
    return b"".join(pieces)


async def test_a_large_file_goes_in_and_out_whole_and_a_stream_ends_with_its_tool(worker, real):
    spec = SandboxSpec("tenant", digest_of(busybox().manifest), SHAPE, DEV_MOUNTS, SecurityProfile.DEV, 0)
    box, piece = await worker.create(sandbox_id := new_id("run"), spec), os.urandom(CHUNK_BYTES)
    process, stream = await start(box, "write", "/large")
    assert isinstance(stream, PairEnd) != isinstance(real, NatsWorker)
    await send(stream, piece, 5)
    await stream.send_eof()
    assert b"\0%d\0" % (5 * CHUNK_BYTES) in await rest_of(stream)
    assert (await process.wait()).exit_code == 0
    assert await rest_of((await start(box, "read", "/large"))[1]) == 5 * piece
    assert (await rest_of((await start(box, "read", "/proc/self/status"))[1])).startswith(b"Name:")

    process, stream = await start(box, "write", "/")
    with pytest.raises(StreamBroken):
        await send(stream, piece, 100)
    assert (await rest_of(stream), (await process.wait()).exit_code) == (b"", errno.EISDIR)

    process, stream = await start(box, "write", "/unfinished")
    worker.destroy(sandbox_id)
    with suppress(SandboxLost):
        assert await stream.receive() == b""
    stream.close()
    with pytest.raises(SandboxLost):
        await process.wait()

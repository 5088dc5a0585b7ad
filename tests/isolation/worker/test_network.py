import pytest
import trio

from pinfold.daemon.workers.streams import egress
from pinfold.protocols.worker.errors import SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.specs import Pipe
from tests.support.real_worker import finish, run, sandbox_spec, sh, spawn

PORT = 4000
CONNECT = f"nc 127.0.0.1 {PORT}"


@pytest.fixture
async def box(worker):
    box = await worker.create("box", sandbox_spec())
    await box.listen(PORT)
    return box


@pytest.fixture
async def site(nursery):
    """The endpoint of a server on the host's loopback."""

    async def answer(stream):
        request = b""
        while not request.endswith(b"\r\n\r\n"):
            request += await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, answer, [listener])
    return f"127.0.0.1:{listener.socket.getsockname()[1]}"


async def test_bytes_and_their_end_cross_a_connection_both_ways(box):
    await box.listen(PORT)
    process = await spawn(box, f"echo ping | {CONNECT}")
    stream = await box.accept(PORT)
    assert [await stream.receive() for _ in range(2)] == [b"ping\n", b""]
    await stream.send(b"pong")
    await stream.send_eof()
    assert (await finish(process))[0] == b"pong"


async def test_a_connection_waits_for_the_next_daemon(real, box, nursery):
    await spawn(box, f"echo ping | {CONNECT}", kill_others_on_exit=False)
    # In the kernel's table, the connection is established or half closed.
    await run(
        box, "until grep -Eq ':0FA0 0[145]' /proc/net/tcp; do sleep 0.1; done", kill_others_on_exit=False
    )
    again = await (await real.connect(nursery)).attach("box")
    assert await (await again.accept(PORT)).receive() == b"ping\n"


async def test_an_accepted_connection_ends_with_its_daemon(real, box, nursery):
    await box.spawn("nc", sh(CONNECT, stdin=Pipe()))
    await box.accept(PORT)
    again = await (await real.connect(nursery)).attach("box")
    assert (await (await again.process("nc")).wait()).ending == "exited"


async def test_a_cancelled_receive_loses_no_bytes(box):
    process = await spawn(box, CONNECT, stdin=Pipe())
    stream = await box.accept(PORT)
    with trio.move_on_after(0.1):
        await stream.receive()
    await process.write(0, b"late")
    await process.close_stdin()
    await trio.sleep(0.2)
    assert await stream.receive() == b"late"


async def test_waiting_for_a_connection_ends_with_the_sandbox(worker, box, nursery):
    async def destroy():
        await worker.info()
        worker.destroy("box")

    nursery.start_soon(destroy)
    with pytest.raises(SandboxLost):
        await box.accept(PORT)


async def test_accepting_needs_a_listener(box):
    with pytest.raises(WorkerError, match="Nothing listens"):
        await box.accept(PORT + 1)


async def test_a_port_that_is_taken_cannot_be_the_proxys(box):
    with pytest.raises(StartError, match=f"port {PORT}"):
        await box.allow_egress([], PORT)


async def test_a_listed_endpoint_is_reached_through_the_proxy(box, site):
    environment = await box.allow_egress([site], 0)
    assert await run(box, f"wget -qO- http://{site}/", env=environment) == b"hello"
    assert await box.refused(0, False) == []


async def test_the_first_list_stands_and_each_refusal_is_reported_once(box, site):
    refused, first = [], await box.allow_egress([], 0)
    async with egress(box, [site], refused.append) as environment:
        said, _ = await finish(await spawn(box, f"wget -qO- http://{site}/; " * 2, env=environment))
    assert environment == first
    assert said.count(b"403") == 2
    assert refused == [site]
    assert await box.refused(1, False) == []

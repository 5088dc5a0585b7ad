"""The daemon's end of the link, against a worker that breaks the rules."""

import math
import struct
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
import trio
from msgspec.structs import replace

from pinfold.daemon.workers import blob_server, client
from pinfold.daemon.workers import remote as remote_module
from pinfold.daemon.workers.blob_server import NOT_NEEDED, PAST_THE_END
from pinfold.daemon.workers.fetches import noting_progress
from pinfold.daemon.workers.plans import PlanReader
from pinfold.daemon.workers.remote import RemoteWorker
from pinfold.daemon.workers.streams import download
from pinfold.protocols.endings import Ending, Exit, Usage
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker import link, replies, wire
from pinfold.protocols.worker.errors import BadFiles, SandboxLost
from pinfold.protocols.worker.facts import Chunk, LogRecord, Piece, Pieces, SandboxStatus
from pinfold.protocols.worker.specs import File, FileContent, ImageBlob, Settings, StoredBlob, Tar
from pinfold.protocols.worker.steps import STREAMS, Plan, Step
from tests.support.images import entry, pack, tar
from tests.support.nats import Nats
from tests.support.real_worker import FOREVER, read, sandbox_spec, sh, until
from tests.support.scripted_worker import INFO, scripted_worker


@pytest.fixture(scope="module")
def enrolled():
    with Nats() as nats:
        yield nats.enrol()


async def when(look):
    async def found():
        return look()

    return await until(found)


@pytest.fixture
def linked(enrolled, tmp_path, monkeypatch):
    """Gives the daemon's end, and the worker."""
    monkeypatch.setattr(remote_module, "DROPPED_SECONDS", FOREVER)

    @asynccontextmanager
    async def link_up(offer=None, lease_seconds=FOREVER, **answers):
        remote = RemoteWorker(
            "w", enrolled.daemon, 1, Settings(lease_seconds), blobs=tmp_path, images=tmp_path
        )
        async with scripted_worker(enrolled.worker, offer) as worker, trio.open_nursery() as nursery:
            worker.answers |= {"attach": True, "spawn": True, "get": 0} | answers
            nursery.start_soon(remote.run)
            await when(lambda: remote.id() or remote.trouble)
            yield remote, worker
            nursery.cancel_scope.cancel()

    return link_up


def store(folder, content):
    Path(folder, digest_of(content).removeprefix("sha256:")).write_bytes(content)
    return digest_of(content)


def packet(worker, **fields):
    channel = worker.frames.channel
    channel.heartbeat_seconds = 1e-6
    [heartbeat] = channel.packets(trio.current_time() + 1)
    return wire.encode(replace(heartbeat, **fields))


def flood(worker, _):
    for _ in range(2 * remote_module.IDLE_BURST):
        worker.publish(wire.encode(worker.offer))


MISDEEDS = {
    "junk": (lambda w, _: w.publish(b"\xc1"), "a malformed message"),
    "nothing": (lambda w, _: w.publish(b""), "a malformed message"),
    "junk for a want": (lambda w, _: w.bulk.publish(link.WANTS, b"\x91" * 100_000), "a malformed message"),
    "junk for a reply": (lambda w, _: w.frames.send(b"\xc1"), "a malformed message"),
    "a large packet": (lambda w, _: w.publish(packet(w, data=bytes(MB // 2))), "a packet of 524,288 bytes"),
    "the start of a large reply": (
        lambda w, _: w.publish(packet(w, data=struct.pack("!IQ", 60 * MB, 0))),
        "more than any call asked for",
    ),
    "an unasked reply": (lambda w, call: w.reply(call + 99, None), "a call that was not made"),
    "the wrong type": (lambda w, call: w.reply(call, "text"), "a malformed message"),
    "more than was asked": (lambda w, call: w.reply(call, Chunk(bytes(MB))), "too long"),
    "output past its limit": (lambda w, call: w.reply(call, Chunk(bytes(11))), "output than its limit"),
    "no output and no end": (lambda w, call: w.reply(call, Chunk(b"")), "with nothing new"),
    "an impossible usage": (
        lambda w, call: w.reply(call, Chunk(b"", Exit(Ending.EXITED, 0, usage=Usage(2**63)))),
        "cannot be true",
    ),
    "a flood": (flood, "messages a second"),
}


@pytest.mark.parametrize("misdeed", MISDEEDS)
async def test_a_worker_that_breaks_the_protocol_is_dropped_with_the_reason(linked, misdeed):
    commit, reason = MISDEEDS[misdeed]
    async with linked() as (remote, worker), trio.open_nursery() as nursery:

        async def misbehave():
            commit(worker, await worker.called("read"))

        process = await (await remote.client.attach("box")).spawn("main", sh("", output_bytes=10))
        nursery.start_soon(misbehave)
        with pytest.raises(SandboxLost):
            await read(process)
        assert reason in await when(lambda: remote.trouble)
        assert (remote.id(), remote.in_contact) == (None, False)


async def test_a_worker_that_gives_step_results_without_end_is_dropped(linked):
    plan = Plan((Step(("true",), "/", 64, 100),) * 3, {}, {}, FOREVER, 10, 0)
    async with linked(read=Chunk(b'{"ending": "exited"}\n')) as (remote, _):
        process = await (await remote.client.attach("box")).spawn("main", plan)
        reader = PlanReader(process, plan)
        for _ in plan.steps:
            await reader.read(0)
        with pytest.raises(SandboxLost):
            await reader.read(0)
        assert "more results than the plan has steps" in await when(lambda: remote.trouble)


@pytest.mark.parametrize(
    ("folder", "export", "headers"),
    [
        ("/tmp", FileContent("a"), "HEADERS_BYTES"),
        ("/tmp", Tar(), "HEADERS_BYTES"),
        (STREAMS.path, Tar(), "STREAM_HEADERS_BYTES"),
    ],
)
async def test_a_download_that_never_ends_is_cut_off(linked, monkeypatch, folder, export, headers):
    monkeypatch.setattr(replies, headers, 1000)
    async with linked(receive=bytes(600)) as (remote, _):
        with pytest.raises(BadFiles, match="larger than its limit"):
            async with download(await remote.client.attach("box"), folder, export, 1000) as chunks:
                [_ async for _ in chunks]


@pytest.mark.parametrize("method", ["renew", "refused"])
async def test_a_worker_cannot_make_work_for_the_daemon_with_a_long_list(linked, method):
    lists = {"renew": [SandboxStatus("box")] * 20_000, "refused": ["example.org:443"] * 101}
    async with linked(**lists) as (remote, _), trio.open_nursery() as nursery:
        box = await remote.client.attach("box")

        async def ask():
            with suppress(SandboxLost):
                await (remote.client.renew([]) if method == "renew" else box.refused(0, True))

        nursery.start_soon(ask)
        assert f"`{method}` that is too long" in await when(lambda: remote.trouble)
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("method", "answer"),
    [
        ("refused", []),
        ("follow", Pieces([])),
        ("follow", Pieces([Piece(6, False, b"")])),
        ("follow", Pieces([Piece(5, False, b"again")])),
        ("follow", Pieces([Piece(6, False, b"a"), Piece(6, False, b"a")])),
    ],
)
async def test_a_worker_cannot_make_a_loop_spin_by_answering_at_once_with_no_news(linked, method, answer):
    async with linked(**{method: answer}) as (remote, _):
        box = await remote.client.attach("box")
        process = await box.spawn("main", sh(""))
        with pytest.raises(SandboxLost):
            await (box.refused(0, True) if method == "refused" else process.follow(5))
        assert f"`{method}` with nothing new" in await when(lambda: remote.trouble)


async def test_a_download_that_comes_a_byte_at_a_time_is_asked_for_slowly(linked, monkeypatch):
    monkeypatch.setattr(client, "TRICKLE_PAUSE_SECONDS", FOREVER)
    async with linked(receive=b"x") as (remote, _):
        stream = await (await remote.client.attach("box")).get("/tmp", Tar(), MB)
        for _ in range(client.MAX_SMALL_PIECES + 1):
            await stream.receive()
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.2):
            await stream.receive()


@pytest.mark.parametrize("fields", [{"vcpu": math.nan}, {"memory_mb": -1}, {"id": "a\nb"}])
async def test_a_worker_that_claims_the_impossible_is_never_used(linked, fields):
    async with linked(info=replace(INFO, **fields)) as (remote, _):
        assert (remote.info, "cannot be true" in remote.trouble) == (None, True)


async def test_a_worker_that_was_dropped_is_taken_again_later(linked, monkeypatch):
    monkeypatch.setattr(remote_module, "DROPPED_SECONDS", 0.3)
    async with linked() as (remote, worker):
        worker.publish(b"\xc1")
        await when(lambda: remote.trouble)
        assert await remote.client.renew([]) == []
        assert (remote.trouble, remote.in_contact) == (None, True)


@pytest.mark.parametrize(
    ("version", "architecture", "reason"),
    [(wire.VERSION + 1, ARCHITECTURE, "Pinfold 9.9, speaks version"), (wire.VERSION, "mips", "host is mips")],
)
async def test_another_version_or_architecture_is_refused_on_both_sides(
    linked, version, architecture, reason
):
    async with linked(link.Offer("home", "ticket", version, "9.9", architecture)) as (remote, worker):
        assert reason in remote.trouble
        assert (await when(lambda: worker.refusals))[0] == link.Refusal("home", remote.trouble, final=True)
        assert (remote.id(), remote.release, worker.frames) == (None, "9.9", None)


async def test_a_second_worker_with_the_same_token_is_refused_and_the_first_goes_on(linked):
    async with linked() as (remote, worker):
        worker.publish(wire.encode(replace(worker.offer, home="elsewhere")))
        [refusal] = await when(lambda: worker.refusals)
        assert (refusal.home, refusal.final, "join token" in refusal.reason) == ("elsewhere", False, True)
        assert await remote.client.renew([]) == []


async def test_a_workers_log_is_bounded_and_bears_its_name(linked, caplog):
    async with linked(logs=[LogRecord(10**9, "x" * MB)]):
        [record, *_] = await when(lambda: [each for each in caplog.records if "xxx" in each.getMessage()])
    assert (record.levelname, record.fields["worker"], len(record.getMessage())) == ("ERROR", "w", 8000)


async def test_a_blob_is_given_only_while_a_call_that_names_it_is_awaited(linked, tmp_path):
    named, other = (StoredBlob(store(tmp_path, content)) for content in (b"named", b"other"))
    async with linked() as (remote, worker):
        box = await remote.client.attach("box")
        assert (await worker.want(named)).error == NOT_NEEDED
        for is_answered in (True, False):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(box.put, [File("/tmp", "input", named)])
                call = await worker.called("put")
                assert await worker.want(named, 1) == link.Range(1, b"amed", 5)
                for blob in (other, ImageBlob(named.digest), StoredBlob("../" + named.digest)):
                    assert await worker.want(blob) == link.Range(1, error=NOT_NEEDED)
                worker.reply(call, None) if is_answered else nursery.cancel_scope.cancel()
            assert (await worker.want(named)).error == NOT_NEEDED


async def test_a_range_is_sent_again_only_so_often_and_a_flood_of_wants_drops_the_worker(
    linked, tmp_path, monkeypatch
):
    async def put():
        with suppress(SandboxLost):
            await (await remote.client.attach("box")).put([File("/tmp", "input", blob)])

    def want(number, offset):
        worker.bulk.publish(link.WANTS, wire.encode(link.Want(number, blob, offset)))

    monkeypatch.setattr(blob_server, "REPEAT_BURST", 2.5)
    monkeypatch.setattr(blob_server, "REPEAT_RATE", 1 / FOREVER)
    monkeypatch.setattr(remote_module, "IDLE_BURST", 100)
    monkeypatch.setattr(remote_module, "IDLE_RATE", 1 / FOREVER)
    blob = StoredBlob(store(tmp_path, bytes(link.RANGE_BYTES + 1)))
    async with linked() as (remote, worker), trio.open_nursery() as nursery:
        nursery.start_soon(put)
        await worker.called("put")
        assert (await worker.want(blob, 2 * link.RANGE_BYTES)).error == PAST_THE_END
        for number in range(10):
            want(number, number)
        want(10, link.RANGE_BYTES)
        assert [link.A_RANGE.decode(await worker.bulk.receive()).id for _ in range(5)] == [0, 1, 2, 3, 10]
        for number in range(100):
            want(number, 0)
        assert "messages a second" in await when(lambda: remote.trouble)


async def test_each_call_that_needs_a_range_hears_of_it_once(linked, tmp_path):
    async def put(name, blob):
        with noting_progress(lambda: heard.append(name)):
            await box.put([File("/tmp", name, blob)])

    heard, (shared, other) = [], (StoredBlob(store(tmp_path, content)) for content in (b"shared", b"other"))
    async with linked() as (remote, worker), trio.open_nursery() as nursery:
        box = await remote.client.attach("box")
        for name, blob in {"first": shared, "second": shared, "third": other}.items():
            nursery.start_soon(put, name, blob)
            await worker.called("put")
        for _ in range(2):
            assert (await worker.want(shared)).data == b"shared"
        assert heard == ["first", "second"]
        nursery.cancel_scope.cancel()


async def test_a_sandbox_entitles_a_worker_to_its_image_and_to_no_other(linked, tmp_path):
    own, other = (pack(base=None, layers=[tar(entry(name))]) for name in "ab")
    for image in (own, other):
        for content in (image.manifest, *map(image.read, image.blobs)):
            store(tmp_path, content)

    async def create():
        with suppress(SandboxLost):
            await remote.client.create("box", sandbox_spec(image=own.digest))

    async with linked() as (remote, worker), trio.open_nursery() as nursery:
        nursery.start_soon(create)
        await worker.called("create")
        for image, error in ((own, None), (other, NOT_NEEDED)):
            for digest in (image.digest, *image.blobs):
                assert (await worker.want(ImageBlob(digest))).error == error
        nursery.cancel_scope.cancel()


async def test_a_worker_that_speaks_but_takes_nothing_in_is_given_up_after_a_lease(linked, monkeypatch):
    monkeypatch.setattr(remote_module, "SILENT_SECONDS", 0.5)
    async with linked(lease_seconds=0.5) as (remote, worker):
        box = await remote.client.attach("box")
        worker.frames.channel.heartbeat_seconds = 0.05
        worker.frames.feed = lambda packet: None
        with pytest.raises(SandboxLost):
            await box.inspect()

"""What `protocols/worker/interface.py` promises, asked of the fake worker, the real one on each runtime, and NATS."""

import io
import random
import signal
import tarfile
from contextlib import nullcontext

import pytest
import trio
import trio.testing

from pinfold.daemon.workers.streams import download
from pinfold.protocols.endings import Ending
from pinfold.protocols.ids import new_id
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.worker.errors import BadFiles, NoSuchFile, SandboxLost, StartError, WorkerError
from pinfold.protocols.worker.facts import FileKind, SandboxStatus, TreeSize
from pinfold.protocols.worker.specs import (
    CacheKey,
    CacheLimits,
    CacheMount,
    File,
    FileContent,
    Output,
    Pipe,
    Scratch,
    Settings,
    StoredBlob,
    Tar,
    Upload,
)
from tests.support.fake_worker import FakeWorker
from tests.support.images import entry, tar
from tests.support.real_worker import (
    FOREVER,
    RealWorker,
    create,
    finish,
    read,
    run,
    sandbox_spec,
    sh,
    spawn,
    until,
)
from tests.support.remote_worker import NatsWorker

SLEEP = f"sleep {2 * FOREVER}"


@pytest.fixture(scope="module", params=["fake", "crun", "runc", "nats"])
def real(request):
    others = {"fake": nullcontext, "nats": NatsWorker}
    with others[request.param]() if request.param in others else RealWorker(request.param) as own:
        yield own


@pytest.fixture
def clock(real):
    return None if real else trio.testing.MockClock(autojump_threshold=0)


@pytest.fixture
async def worker(real, clock, nursery):
    async with real.connected() if real else nullcontext(FakeWorker(nursery)) as own:
        yield own


@pytest.fixture
async def box(worker):
    return await worker.create("box", sandbox_spec())


@pytest.fixture
def crash(real, worker, nursery):
    async def kill_and_replace():
        if isinstance(real, NatsWorker):
            await real.replace()
        elif real:
            real.kill()
            real.start()
            await real.connect(nursery, worker)
        else:
            worker.crash()

    return kill_and_replace


@pytest.fixture
def key():
    return CacheKey(new_id("group"), "tenant", "name")


async def started(box, script=SLEEP, **fields):
    process = await spawn(box, f"echo started; {script}", **fields)
    assert (await read(process)).data == b"started\n"
    return process


async def let_lease_run_out(worker, sandbox_id):
    async def lost():
        return [status for status in await worker.renew([]) if status.id == sandbox_id and status.lost]

    await worker.configure(Settings(lease_seconds=0.1))
    await worker.renew([sandbox_id])
    await until(lost)


async def fetch(box, export, max_bytes=MB):
    async with download(box, "/tmp", export, max_bytes) as chunks:
        return b"".join([chunk async for chunk in chunks])


def files_of(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return {member.name: opened.extractfile(member).read() for member in opened if member.isreg()}


# Repeats


async def test_creating_again_gives_the_same_sandbox(worker, box):
    await box.put([File("/tmp", "mark", b"first")])
    assert await (await worker.create("box", sandbox_spec())).read_file("/tmp", "mark", 10) == b"first"


async def test_spawning_again_runs_nothing(box):
    await (await box.spawn("one", sh("echo first"))).wait()
    assert (await finish(await box.spawn("one", sh("echo second"))))[0] == b"first\n"


async def test_writing_again_adds_only_what_is_new(box):
    process = await spawn(box, "cat", stdin=Pipe())
    for offset, data in ((0, b"abc"), (0, b"abc"), (1, b"bcde")):
        assert await process.write(offset, data)
    assert (await process.status()).stdin_offset == 5
    await process.close_stdin()
    assert (await finish(process))[0] == b"abcde"


async def test_an_attached_sandbox_gives_its_output_again_from_an_offset(worker, box):
    await finish(await box.spawn("one", sh("echo abcdef; exit 3")))
    chunk = await read(await (await worker.attach("box")).process("one"), 2)
    assert (chunk.data, chunk.exit.exit_code) == (b"cdef\n", 3)


async def test_what_was_never_made_is_not_found(worker, box):
    assert await worker.attach("other") is None
    assert await box.process("other") is None


# Processes


async def test_each_process_of_a_sandbox_has_its_own_ending(box):
    waiting = await spawn(box, "cat; exit 5", stdin=Pipe())
    for script, expected in (("exit 3", ("exited", 3, None)), ("kill -9 $$", ("signaled", None, 9))):
        ended = await (await spawn(box, script, kill_others_on_exit=False)).wait()
        assert (ended.ending, ended.exit_code, ended.signal) == expected
    await waiting.close_stdin()
    assert (await waiting.wait()).exit_code == 5


async def test_an_exit_kills_the_others_unless_told_not_to(box):
    other = await started(box, kill_others_on_exit=False)
    await run(box, "exit 0")
    assert (await other.wait()).signal == signal.SIGKILL


async def test_a_signal_reaches_the_process(box):
    process = await started(box)
    await process.signal(signal.SIGTERM)
    assert (await process.wait()).signal == signal.SIGTERM


async def test_a_late_process_times_out_and_its_sandbox_runs_another(box):
    assert (await (await spawn(box, SLEEP, wall_seconds=0.3)).wait()).ending == Ending.TIMEOUT
    assert await run(box, "echo next") == b"next\n"


async def test_a_stop_gives_its_ending_only_to_what_had_not_ended(box):
    await (ended := await spawn(box, "exit 3")).wait()
    running = await started(box)
    box.stop(Ending.CANCELLED, "Asked.")
    box.stop(Ending.LOST, "Too late.")
    stopped = await running.wait()
    assert (stopped.ending, stopped.detail) == (Ending.CANCELLED, "Asked.")
    assert (await ended.wait()).exit_code == 3


async def test_a_stopped_sandbox_keeps_its_files_and_runs_nothing(box):
    await run(box, "echo before > mark")
    box.stop(Ending.CANCELLED, None)
    assert (await finish(await spawn(box, "echo after > mark")))[1].ending == Ending.CANCELLED
    assert await box.read_file("/tmp", "mark", 10) == b"before\n"


@pytest.mark.parametrize("fields", [{"argv": ("/missing",)}, {"cwd": "/missing"}])
async def test_a_command_that_cannot_run_fails_to_start(box, fields):
    _, ended = await finish(await spawn(box, "exit 0", **fields))
    assert ended.ending == Ending.FAILED_TO_START
    assert "'/missing': No such file" in ended.detail


# Input and output


async def test_merged_output_keeps_its_order(box):
    assert await run(box, "echo a; echo b >&2; echo c") == b"a\nb\nc\n"


async def test_stderr_can_be_separate(box):
    process = await spawn(box, "echo a; echo b >&2; echo c", separate_stderr=True)
    assert [(await finish(process, output))[0] for output in Output] == [b"a\nc\n", b"b\n"]


@pytest.mark.parametrize("data", [None, b"", b"x" * MB], ids=["none", "empty", "large"])
async def test_stdin_comes_from_bytes(box, data):
    assert await run(box, "cat", stdin=data) == (data or b"")


async def test_a_stored_blob_is_fetched_by_its_digest(real, worker, box):
    if real:
        real.add_blob(b"blob")
    else:
        worker.blobs[digest_of(b"blob")] = b"blob"
    blob = StoredBlob(digest_of(b"blob"))
    await box.put([File("/tmp", "input", blob)])
    assert await run(box, "cat; cat input", stdin=blob) == b"blobblob"


async def test_a_write_that_leaves_a_gap_is_refused(box):
    with pytest.raises(WorkerError, match="none can follow"):
        await (await spawn(box, "cat", stdin=Pipe())).write(1, b"a")


async def test_a_write_to_a_process_that_has_ended_says_so(box):
    await (process := await spawn(box, "exit 0", stdin=Pipe())).wait()
    assert not await process.write(0, b"a")


@pytest.mark.parametrize(("size", "truncated"), [(100, False), (101, True), (MB, True)])
async def test_output_past_the_cap_is_dropped_and_the_process_goes_on(box, size, truncated):
    await (process := await spawn(box, "cat; exit 3", stdin=b"x" * size, output_bytes=100)).wait()
    chunk = await read(process)
    assert (chunk.data, chunk.truncated, chunk.exit.exit_code) == (b"x" * 100, truncated, 3)


async def test_without_a_cap_a_process_waits_for_its_reader_and_nothing_is_lost(box):
    data = random.Random(0).randbytes(6 * MB)
    process = await spawn(box, "cat", stdin=data)
    with trio.move_on_after(0.5) as waiting:
        await process.wait()
    assert waiting.cancelled_caught
    assert digest_of((await finish(process))[0]) == digest_of(data)


async def test_output_that_was_let_go_cannot_be_read_again(box):
    await (process := await spawn(box, "echo abcdef")).wait()
    chunk = await process.read(Output.STDOUT, 3, 2, 2, 0)
    assert (chunk.data, chunk.exit) == (b"de", None)
    assert (await read(process, 2)).data == b"cdef\n"
    with pytest.raises(WorkerError, match="held from 2"):
        await read(process, 1)


async def test_a_read_gathers_until_the_end(box):
    process = await spawn(box, "echo a; sleep 0.1; echo b")
    chunk = await process.read(Output.STDOUT, 0, 100, 0, FOREVER)
    assert (chunk.data, chunk.exit.exit_code) == (b"a\nb\n", 0)


# Leases


async def test_a_renewed_lease_outlasts_one_that_is_not(worker):
    for seconds in (0.5, 2, 8, 32):  # A slow machine may miss a short lease.
        renewed, neglected = f"renewed-{seconds:.0f}", f"neglected-{seconds:.0f}"
        await worker.configure(Settings(lease_seconds=FOREVER))
        box, _ = [await worker.create(name, sandbox_spec()) for name in (renewed, neglected)]
        await worker.configure(Settings(lease_seconds=seconds))
        await worker.renew([renewed, neglected])
        await worker.configure(Settings(lease_seconds=FOREVER))
        if SandboxStatus(renewed) in await worker.renew([renewed]):
            break
        worker.destroy(renewed)
        worker.destroy(neglected)

    async def lost():
        return [status.id for status in await worker.renew([]) if status.lost]

    assert await until(lost) == [neglected]
    assert await run(box, "echo alive") == b"alive\n"


async def test_a_lease_that_runs_out_ends_the_guest(worker, box, nursery):
    process = await started(box)
    nursery.start_soon(let_lease_run_out, worker, "box")
    ended = await process.wait()
    assert ended.ending == Ending.LOST
    assert "lease expired" in ended.detail


async def test_a_lost_sandbox_cannot_be_renewed_attached_or_made_again(worker, box):
    await let_lease_run_out(worker, "box")
    [status] = await worker.renew(["box"])
    assert "lease expired" in status.lost
    assert await worker.attach("box") is None
    with pytest.raises(SandboxLost):
        await worker.create("box", sandbox_spec())


async def test_kept_files_outlast_the_lease(worker):
    box = await worker.create("box", sandbox_spec(keep_files=True))
    await run(box, "echo kept > mark")
    process = await started(box)
    await let_lease_run_out(worker, "box")
    assert (await process.wait()).ending == Ending.LOST
    assert await (await worker.attach("box")).read_file("/tmp", "mark", 10) == b"kept\n"


async def test_a_destroyed_sandbox_is_gone(worker, box):
    process = await started(box)
    assert await worker.renew([]) == [SandboxStatus("box")]
    for sandbox_id in ("box", "box", "never-made"):
        worker.destroy(sandbox_id)
    assert await worker.renew(["box"]) == []
    with pytest.raises(SandboxLost):
        await process.wait()


# The worker's death


async def test_a_call_in_flight_learns_that_the_worker_died(worker, box, crash):
    before, process = await worker.info(), await started(box)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(crash)
        with pytest.raises(SandboxLost):
            await process.wait()
    assert (await worker.info()).id != before.id


async def test_only_the_kept_files_of_a_sandbox_that_ran_something_outlast_the_worker(worker, box, crash):
    await started(box)
    await worker.create("unused", sandbox_spec(keep_files=True))
    kept = await worker.create("kept", sandbox_spec(keep_files=True))
    await run(kept, "echo kept > mark")
    await crash()
    assert [(status.id, bool(status.lost)) for status in await worker.renew(["kept"])] == [("kept", True)]
    recovered = await worker.attach("kept")
    assert files_of(await fetch(recovered, Tar())) == {"mark": b"kept\n"}
    for call in (lambda: run(recovered, "exit 0"), lambda: kept.read_file("/tmp", "mark", 10)):
        with pytest.raises(SandboxLost):
            await call()


async def test_kept_files_that_were_destroyed_do_not_come_back(worker, crash):
    await run(await worker.create("kept", sandbox_spec(keep_files=True)), "exit 0")
    worker.destroy("kept")
    await worker.info()
    await crash()
    assert await worker.renew([]) == []


# Files


async def test_the_guest_reads_but_cannot_write_a_read_only_folder(worker):
    box = await create(worker, Scratch("/in", writable=False))
    await box.put([File("/in", "deep/input", b"given")])
    assert await run(box, "cat /in/deep/input") == b"given"
    assert (await (await spawn(box, "echo no > /in/new")).wait()).exit_code == 1


@pytest.mark.parametrize(
    ("path", "error"),
    [("missing", NoSuchFile), ("deep", BadFiles), ("deep/large", BadFiles), ("../out", BadFiles)],
)
async def test_a_file_that_cannot_be_given_has_a_typed_error(box, path, error):
    await box.put([File("/tmp", "deep/large", b"x" * 11)])
    with pytest.raises(error):
        await box.read_file("/tmp", path, 10)
    with pytest.raises(error):
        await fetch(box, FileContent(path), 10)


async def test_a_file_cannot_be_put_outside_its_folder(box):
    with pytest.raises(BadFiles):
        await box.put([File("/tmp", "../out", b"")])


async def test_a_listing_is_in_name_order_with_paths_from_the_folder(box):
    await box.put([File("/tmp", path, b"abc") for path in ("out/z", "out/a/b", "other")])
    listed = await box.list_files("/tmp", "out", 3)
    assert [(info.path, info.size if info.kind is FileKind.FILE else info.kind) for info in listed] == [
        (b"out/a", FileKind.FOLDER),
        (b"out/a/b", 3),
        (b"out/z", 3),
    ]


@pytest.mark.parametrize(("path", "error"), [("missing", NoSuchFile), ("a", BadFiles), ("", BadFiles)])
async def test_a_folder_that_cannot_be_given_has_a_typed_error(box, path, error):
    await box.put([File("/tmp", name, b"abc") for name in "ab"])
    with pytest.raises(error):
        await box.list_files("/tmp", path, 1)
    with pytest.raises(error):
        await fetch(box, Tar(path), 5)


async def test_a_large_file_is_given_whole(box):
    data = random.Random(0).randbytes(MB)
    await box.put([File("/tmp", "large", data)])
    assert await fetch(box, FileContent("large")) == await box.read_file("/tmp", "large", MB) == data


async def test_a_tar_holds_a_folder_or_only_what_was_named(box):
    await box.put([File("/tmp", path, b"abc") for path in ("out/a", "out/b", "other")])
    assert files_of(await fetch(box, Tar("out"))) == {"a": b"abc", "b": b"abc"}
    assert files_of(await fetch(box, Tar("out", only=("b", "missing")))) == {"b": b"abc"}


async def test_an_upload_sent_in_repeated_parts_is_unpacked(box):
    archive = tar(entry("deep/a", b"one"), entry("b", b"two"))
    for offset in (0, 0, 600):
        await box.upload("up", offset, archive[offset : 600 if offset == 0 else None])
    await box.unpack("/tmp", Upload("up"), 0, MB)
    assert await run(box, "cat deep/a; cat b") == b"onetwo"


async def test_a_discarded_upload_is_gone(box):
    await box.upload("up", 0, tar())
    box.discard_upload("up")
    with pytest.raises(WorkerError, match="no upload"):
        await box.unpack("/tmp", Upload("up"), 0, MB)


@pytest.mark.parametrize(
    "archive", [b"junk" * 500, tar(entry("../out")), tar(entry("a", b"x" * 11))], ids=["junk", "out", "large"]
)
async def test_a_bad_tar_is_refused(box, archive):
    with pytest.raises(BadFiles):
        await box.unpack("/tmp", archive, 0, 10)


async def test_a_tar_fills_a_writable_mount_within_and_leaves_out_a_read_only_one(worker):
    box = await create(worker, Scratch("/tmp/open"), Scratch("/tmp/shut", writable=False))
    await box.unpack("/tmp", tar(entry("open/a", b"in"), entry("shut/a", b"out")), 0, MB)
    assert await run(box, "cat open/a") == b"in"
    assert await box.list_files("/tmp/shut", "", 10) == []


async def test_removing_passes_over_what_is_missing(box):
    await box.put([File("/tmp", path, b"") for path in ("deep/a", "b")])
    await box.remove("/tmp", ["missing", "deep/a"])
    assert [info.path for info in await box.list_files("/tmp", "", 10)] == [b"b"]


# The cache


async def test_the_first_filling_of_a_key_stands(worker, key):
    assert not await worker.has_cache(key)
    for content in (b"first", b"second"):
        await worker.fill_cache(key, tar(entry("a", content)))
    assert await worker.has_cache(key)
    assert await run(await create(worker, CacheMount("/cache", key)), "cat /cache/a") == b"first"


async def test_a_read_only_cache_must_exist(worker, key):
    with pytest.raises(StartError, match="cache"):
        await create(worker, CacheMount("/cache", key))


async def test_a_sandbox_that_could_not_be_made_is_not_listed(worker, key):
    with pytest.raises(StartError):
        await create(worker, CacheMount("/cache", key))
    assert await worker.renew([]) == []


async def test_saving_a_folder_ends_the_guest_and_caches_it(worker, box, key):
    await box.put([File("/tmp", "modules/a", b"saved")])
    process = await started(box)
    assert await box.save_cache("/tmp", "modules", key, None)
    assert (await process.wait()).ending == Ending.CANCELLED
    assert await run(await create(worker, CacheMount("/cache", key)), "cat /cache/a") == b"saved"


async def test_a_folder_over_the_limit_is_not_cached(worker, box, key):
    await box.put([File("/tmp", "modules/a", b"x" * 100_000)])
    assert not await box.save_cache("/tmp", "modules", key, TreeSize(50_000, 10))
    assert not await worker.has_cache(key)


async def test_a_writable_cache_is_one_sandboxs_until_it_is_saved(worker, key):
    mount = CacheMount("/cache", key, writable=True)
    await run(first := await create(worker, mount), "echo one > /cache/a")
    assert await first.save_cache("/cache", "", key, None)
    second, third = await create(worker, mount), await create(worker, mount)
    assert await run(second, "cat /cache/a") == b"one\n"
    assert await third.list_files("/cache", "", 10) == []


async def test_a_fresh_cache_is_empty_and_no_older_copy_comes_back(worker, key):
    older = await create(worker, CacheMount("/cache", key, writable=True))
    await worker.fill_cache(key, tar(entry("spoiled")))
    fresh = await create(worker, CacheMount("/cache", key, writable=True, fresh=True))
    assert await fresh.list_files("/cache", "", 10) == []
    assert not await older.save_cache("/cache", "", key, None)
    assert await fresh.save_cache("/cache", "", key, None)


async def test_trimming_spares_what_is_mounted_or_named(worker, key):
    keys = [CacheKey(key.group, key.tenant, name) for name in ("mounted", "named", "idle")]
    for each in keys:
        await worker.fill_cache(each, tar(entry("a")))
    await create(worker, CacheMount("/cache", keys[0]))
    await trio.sleep(0.05)
    await worker.trim_cache(key.group, CacheLimits(0, keep=(keys[1],)))
    assert [await worker.has_cache(each) for each in keys] == [True, True, False]


@pytest.mark.parametrize("real", ["crun", "runc"], indirect=True)
async def test_a_low_weight_is_a_hundredth_of_the_usual_and_the_guest_cannot_raise_it(worker):
    script = """cd /sys/fs/cgroup; [ -e cpu.weight ] && f=cpu.weight || f=cpu/cpu.shares
        (echo 500 > $f) 2>&-; cat $f"""
    weights = [int(await run(await create(worker, low_weight=low), script)) for low in (False, True)]
    assert weights in ([1024, 10], [100, 1])

"""`pinfold worker run` over real NATS: what it fetches and keeps, what it survives, and when it gives up."""

import os
import random
import signal
import subprocess
import tempfile

import pytest
import trio

from pinfold.daemon.workers import remote as remote_module
from pinfold.daemon.workers.remote import RemoteWorker
from pinfold.daemon.workers.streams import download
from pinfold.protocols.limits import MB
from pinfold.protocols.oci.manifests import digest_of
from pinfold.protocols.proxies import Proxy
from pinfold.protocols.worker.errors import HostFault, StartError
from pinfold.protocols.worker.specs import File, FileContent, Pipe, SecurityProfile, Settings, StoredBlob
from pinfold.protocols.worker.steps import STREAMS, Plan, Step
from tests.support.daemon import LAUNCHER
from tests.support.images import entry, pack, tar
from tests.support.real_worker import FOREVER, busybox, create, finish, patched_python, run, sandbox_spec, sh
from tests.support.remote_worker import NatsWorker, WorkerHost
from tests.support.tinyproxy import tinyproxy

pytestmark = pytest.mark.slow

#: Half is for blobs, and half for layers. Busybox's layer takes under 3 MB.
CACHE_MB = 16
QUICK_PINGS = """
import sys
if "--join-file" in sys.orig_argv:
    from pinfold.daemon.workers import process
    process.PING_SECONDS = 0.25
"""


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    with tinyproxy(tmp_path_factory.mktemp("proxy")) as own:
        yield own


@pytest.fixture(scope="module")
def real(proxy):
    with tempfile.NamedTemporaryFile("w", buffering=1, suffix=".toml") as config:
        os.chmod(config.name, 0o644)
        config.write(f'[network]\nproxy = "{proxy.url}"\n')
        with NatsWorker("--cache-mb", CACHE_MB, "--config", config.name) as own:
            yield own


def noise(seed, size):
    return random.Random(seed).randbytes(size)


def fetched(real):
    return {f"sha256:{path.name}" for path in real.host.state_dir.glob("cache/fetched/*/*")}


def image_with(content):
    base = [busybox().read(digest) for digest in busybox().blobs if len(busybox().read(digest)) > 10_000]
    return pack(base=None, layers=[*base, tar(entry("data", content))], compression="")


# Blobs


async def test_a_blob_of_many_ranges_is_fetched_whole_and_only_once(real, worker):
    digest = real.add_blob(content := noise(1, 3 * MB + 1))
    for _ in range(2):
        box = await create(worker)
        assert (await run(box, "sha256sum", stdin=StoredBlob(digest)))[:64].decode() == digest[7:]
        (real.blobs / digest[7:]).unlink(missing_ok=True)
    assert digest == digest_of(content)


async def test_a_blob_with_another_digest_is_refused_and_not_kept(real, worker):
    (real.blobs / digest_of(b"promised")[7:]).write_bytes(b"swapped")
    with pytest.raises(HostFault, match="another digest"):
        await (await create(worker)).put([File("/tmp", "input", StoredBlob(digest_of(b"promised")))])
    assert digest_of(b"promised") not in fetched(real)


async def test_an_image_that_the_daemon_lacks_cannot_start(worker):
    with pytest.raises(StartError, match="No such file"):
        await create(worker, image=digest_of(b"no image"))


async def test_old_blobs_give_way_but_not_those_that_a_plan_has_yet_to_read(real, worker):
    late, *others = (real.add_blob(noise(seed, 3 * MB)) for seed in range(10, 14))
    steps = tuple(
        Step(("sh", "-c", script), "/tmp", 64, 100, stdin=stdin)
        for script, stdin in (("until [ -e go ]; do sleep 0.05; done", None), ("wc -c", "late"))
    )
    box = await create(worker, STREAMS, profile=SecurityProfile.STEPS)
    plan = await box.spawn("plan", Plan(steps, {"late": StoredBlob(late)}, {}, FOREVER, 100, MB))
    for digest in others:
        await box.put([File("/tmp", "input", StoredBlob(digest))])
    assert fetched(real) & {late, *others} == {late, others[-1]}
    await box.put([File("/tmp", "go", b"")])
    assert (await finish(plan))[0].count(b'"exit_code":0') == 2


async def test_old_layers_give_way_but_not_those_in_use_and_they_come_back(real, worker):
    def is_unpacked(content):
        return (real.host.state_dir / "cache/layers" / digest_of(tar(entry("data", content)))[7:]).exists()

    used, idle, new = contents = [noise(seed, 2 * MB) for seed in range(20, 23)]
    images = [real.add_image(image_with(content)) for content in contents]
    box = await create(worker, image=images[0])
    await worker.create("idle", sandbox_spec(image=images[1]))
    worker.destroy("idle")
    await create(worker, image=images[2])
    await real.until(lambda: not is_unpacked(idle))
    assert is_unpacked(used)
    assert is_unpacked(new)
    for each, content in ((box, used), (await create(worker, image=images[1]), idle)):
        assert (await run(each, "sha256sum /data"))[:64].decode() == digest_of(content)[7:]


# Egress


async def test_a_workers_own_proxy_and_login_take_the_place_of_the_daemons(real, worker, proxy, nursery):
    async def answer(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello")

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    nursery.start_soon(trio.serve_listeners, answer, [listener])
    site = f"127.0.0.1:{listener.socket.getsockname()[1]}"
    without_login = Proxy("127.0.0.1", int(proxy.url.rpartition(":")[2]))
    await worker.configure(Settings(FOREVER, proxy=without_login))
    box = await create(worker)
    assert await run(box, f"wget -qO- http://{site}/", env=await box.allow_egress([site], 0)) == b"hello"
    assert proxy.asked() == [f"GET http://{site}/"]


# What it survives


async def test_a_guest_goes_on_from_one_daemon_to_the_next(real):
    async with real.daemon() as first:
        process = await (await first.create("box", sandbox_spec())).spawn("cat", sh("cat", stdin=Pipe()))
        await process.write(0, b"one")
    async with real.connected() as second:
        process = await (await second.attach("box")).process("cat")
        await process.write(0, b"one two")
        await process.close_stdin()
        assert (await finish(process))[0] == b"one two"


async def test_streams_and_fetches_lose_and_repeat_nothing_when_the_only_node_dies(real, worker):
    [node], content = real.nats.nodes, noise(30, 12 * MB)
    box, parts = await create(worker), []
    await box.put([File("/tmp", "out", content)])
    digest = real.add_blob(content[::-1])
    async with trio.open_nursery() as nursery, download(box, "/tmp", FileContent("out"), 12 * MB) as chunks:
        nursery.start_soon(box.put, [File("/tmp", "in", StoredBlob(digest))])
        async for chunk in chunks:
            if len(parts) == 2:
                nursery.start_soon(trio.to_thread.run_sync, lambda: (node.kill(), node.start()))
            parts.append(chunk)
    assert digest_of(b"".join(parts)) == digest_of(content)
    assert (await run(box, "sha256sum in"))[:64].decode() == digest[7:]


async def test_a_renewal_that_comes_late_does_not_extend_the_lease(real, worker):
    [node] = real.nats.nodes
    await worker.create("box", sandbox_spec())
    # The lease is long until the renewal arrives. By then more than its new length has passed since it was made.
    await worker.configure(Settings(lease_seconds=1))
    node.process.send_signal(signal.SIGSTOP)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(worker.renew, ["box"])
        await trio.sleep(1.2)
        node.process.send_signal(signal.SIGCONT)
    [status] = await worker.renew(["box"])
    assert "expired" in status.lost


@pytest.mark.system
async def test_a_killed_worker_run_takes_its_process_with_it_and_the_next_is_taken_at_once(real, worker):
    pid, before = real.host.worker_pid(), real.remote.id()
    real.host.process.kill()
    real.host.process.wait()
    real.host.start()
    await real.until(lambda: real.remote.id() not in (None, before))
    assert real.host.worker_pid() != pid
    assert "join token" not in real.host.log()
    assert await run(await create(worker), "echo next") == b"next\n"


@pytest.mark.system
async def test_a_daemon_from_a_backup_is_refused_while_a_newer_ones_guest_runs(real, nursery):
    async with real.daemon() as newer:
        await newer.create("box", sandbox_spec())
        await newer.configure(Settings(lease_seconds=1))
        older = RemoteWorker("w", real.enrolled.daemon, 0, Settings(), blobs=real.blobs, images=real.blobs)
        nursery.start_soon(older.run)
        assert "epoch" in await real.until(lambda: older.trouble)
        await newer.renew(["box"])
    [status] = await older.client.renew([])
    assert "expired" in status.lost
    older.client.destroy("box")
    await older.client.info()


@pytest.mark.system
async def test_a_process_that_hangs_is_replaced(real, nursery):
    enrolled = real.nats.enrol()
    remote = RemoteWorker("w", enrolled.daemon, 1, Settings(), blobs=real.blobs, images=real.blobs)
    nursery.start_soon(remote.run)
    with (
        patched_python(QUICK_PINGS) as folder,
        WorkerHost(enrolled.worker.encode(), prefix=["env", f"PYTHONPATH={folder}"]) as host,
    ):
        hung = await real.until(remote.id)
        host.signal(signal.SIGSTOP)
        await real.until(lambda: remote.id() not in (None, hung))
        assert "has stopped answering" in host.log()
        assert await remote.client.renew([]) == []


# Refusals


@pytest.mark.parametrize(
    ("content", "said"), [(None, "cannot be read"), (b"\xff junk", "holds no join token")]
)
def test_a_bad_join_file_is_named(tmp_path, content, said):
    if content:
        (tmp_path / "join").write_bytes(content)
    command = [LAUNCHER, "worker", "run", "--join-file", tmp_path / "join", "--state-dir", tmp_path / "state"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, said in done.stderr, os.path.exists(tmp_path / "state")) == (2, True, False)


@pytest.mark.system
def test_a_daemons_state_directory_is_refused(real):
    host = WorkerHost(real.enrolled.worker.encode())
    (host.state_dir / "data").mkdir()
    (host.state_dir / "data/pinfold.db").touch()
    with host:
        assert (host.process.wait(120), "its own --state-dir" in host.log()) == (2, True)


@pytest.mark.system
async def test_a_worker_that_the_daemon_refuses_says_why_and_exits(real, nursery, monkeypatch):
    monkeypatch.setattr(remote_module, "ARCHITECTURE", "riscv64")
    enrolled = real.nats.enrol()
    nursery.start_soon(
        RemoteWorker("w", enrolled.daemon, 1, Settings(), blobs=real.blobs, images=real.blobs).run
    )
    with WorkerHost(enrolled.worker.encode()) as host:
        assert await trio.to_thread.run_sync(host.process.wait, 120) == 2
        assert "the daemon's images are for riscv64" in host.log()

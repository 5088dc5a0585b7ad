"""The real worker's process: whom it serves, what it survives, and what it leaves."""

import itertools
import json
import os
import shutil
import signal
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import trio
from msgspec import Raw
from msgspec.structs import replace

from pinfold.daemon.workers.connection import Connection, WorkerGone
from pinfold.isolation.files.space import DiskFloor
from pinfold.isolation.linux.bootstrap import RECORD
from pinfold.isolation.net.frames import FrameSocket
from pinfold.isolation.worker.blobs import LocalBlobs
from pinfold.isolation.worker.files import SandboxFiles, Storage
from pinfold.protocols.endings import Ending
from pinfold.protocols.limits import MB, Shape
from pinfold.protocols.worker import wire
from pinfold.protocols.worker.errors import BadFiles, HostDiskFull, OverQuota, StartError, WorkerError
from pinfold.protocols.worker.facts import Statistics
from pinfold.protocols.worker.specs import DEV_MOUNTS, File, Pipe, Scratch, SecurityProfile, Settings, Tar
from pinfold.protocols.worker.steps import STREAMS, Plan, Step
from tests.support.images import entry, tar
from tests.support.real_worker import (
    FOREVER,
    RealWorker,
    create,
    finish,
    patched_python,
    read,
    run,
    sandbox_spec,
    sh,
    spawn,
    until,
)

TRACED = """
#include <signal.h>
#include <sys/ptrace.h>
int main(void) { return ptrace(PTRACE_TRACEME, 0, 0, 0) || raise(SIGUSR1); }
"""
SLOW_LAUNCH = """
import socket, time
send_fds = socket.send_fds
socket.send_fds = lambda *arguments: time.sleep(4) or send_fds(*arguments)
"""


def framed(message):
    return struct.pack("!I", len(message)) + message


def call(target, method):
    return framed(wire.encode(wire.Call(1, target, method, Raw(wire.encode(())))))


# Daemons


async def test_a_daemon_of_a_lower_epoch_is_refused(real, worker):
    with real.process.connect() as sock, pytest.raises(WorkerError, match="epoch"):
        await Connection.over(sock).greet(0)
    assert await worker.renew([]) == []


async def test_a_daemon_of_another_version_is_refused(real, worker, monkeypatch):
    with monkeypatch.context() as patched, real.process.connect() as sock:
        patched.setattr(wire, "VERSION", wire.VERSION + 1)
        with pytest.raises(WorkerError, match="version"):
            await Connection.over(sock).greet(next(real.epochs))
    assert await worker.renew([]) == []


async def test_a_newer_daemon_takes_over_from_the_older(real, worker, nursery):
    older = await (await worker.create("box", sandbox_spec())).spawn("cat", sh("cat", stdin=Pipe()))
    await older.write(0, b"one")
    newer = await (await (await real.connect(nursery)).attach("box")).process("cat")
    with pytest.raises(WorkerGone):
        await older.wait()
    await newer.write(0, b"one two")
    await newer.close_stdin()
    assert (await finish(newer))[0] == b"one two"


MALFORMED = {
    "junk": framed(b"\xc1"),
    "too large": struct.pack("!I", wire.MAX_MESSAGE_BYTES + 1),
    "not in the interface": call((), "forget_daemon"),
    "no such target": call(("a", "b", "c"), "wait"),
}


@pytest.mark.parametrize("kind", MALFORMED)
async def test_a_malformed_message_ends_only_its_connection(real, worker, nursery, kind):
    await worker.create("box", sandbox_spec())
    with real.process.connect() as sock:
        await Connection.over(sock).greet(next(real.epochs))
        sock.sendall(MALFORMED[kind])
        assert await FrameSocket(sock, MB).receive() is None
    assert await run(await (await real.connect(nursery)).attach("box"), "echo alive") == b"alive\n"


async def test_an_answer_too_large_for_the_wire_is_refused_and_the_connection_stays(worker):
    box = await create(worker, shape=Shape("roomy", 1, 128, 128))
    await run(box, f"truncate -s {wire.MAX_MESSAGE_BYTES} large")
    with pytest.raises(BadFiles, match="ask for less"):
        await box.read_file("/tmp", "large", wire.MAX_MESSAGE_BYTES)
    assert await run(box, "echo alive") == b"alive\n"


# Endings


async def test_a_worker_that_was_paused_changes_no_ending(real, worker):
    scripts = {"exit 0": Ending.EXITED, "kill -9 $$": Ending.SIGNALED, "sleep 2.5": Ending.TIMEOUT}
    boxes = [await create(worker) for _ in scripts]
    processes = [
        await spawn(box, f"echo; sleep 1; {script}", wall_seconds=3)
        for box, script in zip(boxes, scripts, strict=True)
    ]
    for process in processes:
        await read(process)  # A spawn returns before the worker has launched anything.
    os.kill(real.pid, signal.SIGSTOP)
    try:
        await trio.sleep(4)
    finally:
        os.kill(real.pid, signal.SIGCONT)
    assert [(await process.wait()).ending for process in processes] == list(scripts.values())


async def test_a_worker_that_is_held_up_before_a_launch_takes_none_of_the_process_s_time(monkeypatch):
    with patched_python(SLOW_LAUNCH) as folder:
        monkeypatch.setenv("PYTHONPATH", folder)
        with RealWorker() as slow:
            async with slow.connected() as worker:
                assert await run(await create(worker), "sleep 0.1; echo done", wall_seconds=4) == b"done\n"


async def test_a_process_that_its_sibling_stopped_holds_up_no_other(worker):
    box = await create(worker)
    stopped = await spawn(box, f"echo $$; sleep {FOREVER}", kill_others_on_exit=False)
    await run(box, f"kill -STOP {int((await read(stopped)).data)}", kill_others_on_exit=False)
    assert await run(box, "echo next") == b"next\n"
    assert (await stopped.wait()).signal == signal.SIGKILL


async def test_a_process_that_the_init_traces_times_out_and_holds_up_no_other(worker, tmp_path):
    subprocess.run(
        ["cc", "-static", "-xc", "-o", tmp_path / "traced", "-"], input=TRACED.encode(), check=True
    )
    box = await create(worker)
    await box.put([File("/tmp", "traced", (tmp_path / "traced").read_bytes(), 0o755)])
    traced = await spawn(box, "exec ./traced", wall_seconds=0.5)
    assert (await traced.wait()).ending == Ending.TIMEOUT
    assert await run(box, "echo next") == b"next\n"


# Disk


async def test_a_tar_that_is_over_the_quota_changes_nothing(worker):
    box = await create(worker, shape=Shape("tight", 1, 128, disk_mb=1))
    await run(box, "echo old > a")
    with pytest.raises(OverQuota):
        await box.unpack("/tmp", tar(entry("a", b"new"), entry("large", bytes(MB))), 0, 2 * MB)
    assert await run(box, "ls -A; cat a") == b"a\nold\n"


async def test_a_second_tar_is_laid_over_the_first_in_a_mount_within(worker):
    shut = Scratch("/tmp/shut", writable=False)
    box = await create(worker, Scratch("/tmp/open"), shut, Scratch("/tmp/shut/inner"))
    for name in "ab":
        await box.unpack("/tmp", tar(entry(f"open/deep/{name}", name.encode())), 0, MB)
    assert await run(box, "cat open/deep/*") == b"ab"


@pytest.mark.parametrize(("above", "fault"), [("total", StartError), ("free", HostDiskFull)])
async def test_inputs_wait_for_room_on_the_disk_unless_they_can_never_fit(tmp_path, above, fault):
    floor = DiskFloor(getattr(shutil.disk_usage(tmp_path), above) // MB + 100)
    files = SandboxFiles({"/in": tmp_path}, (), Storage(LocalBlobs(tmp_path, tmp_path), tmp_path, floor))
    with pytest.raises(fault, match="less than"):
        await files.put([File("/in", "input", bytes(100_000))])
    with pytest.raises(fault, match="less than"):
        await files.unpack("/in", tar(entry("input", b"x")), 0, MB)
    assert os.listdir(tmp_path) == []


# Leaks


def holdings(real):
    proc, scratch = Path(f"/proc/{real.pid}"), real.state / "scratch"
    roots = json.loads((scratch / RECORD).read_text())["cgroups"]
    processes = subprocess.run(["ps", "-opid=", f"--ppid={real.pid}"], capture_output=True)
    return {
        "descriptors": len(os.listdir(proc / "fd")),
        "mounts": len((proc / "mountinfo").read_text().splitlines()),
        "cgroups": [path for root in roots for path in Path(root).glob("box_*")],
        "folders": os.listdir(scratch / "sandboxes"),
        # Zombies too.
        "children": processes.stdout.split(),
    }


def plan_specs():
    kept = replace(sandbox_spec(profile=SecurityProfile.DEV, user=0), mounts=(*DEV_MOUNTS, STREAMS))
    return sandbox_spec(STREAMS, profile=SecurityProfile.STEPS), kept


async def use_sandboxes(worker, name):
    """One for each way in which a sandbox can be left."""
    with trio.move_on_after(0.002):
        await worker.create(name, sandbox_spec())
    worker.destroy(name)
    for script in ("exit 0", "yes", f"sleep {FOREVER} & nc 127.0.0.1 4000"):
        box = await worker.create(name, sandbox_spec(keep_files=True))
        await box.listen(4000)
        await box.allow_egress([], 0)
        await box.upload("unused", 0, b"a")
        await box.put([File("/tmp", "large", bytes(MB))])
        await box.get("/tmp", Tar(), 2 * MB)
        process = await spawn(box, script, stdin=Pipe(), separate_stderr=True, output_bytes=10)
        await (box.accept(4000) if "nc" in script else finish(process) if "exit" in script else read(process))
        worker.destroy(name)
    # Each has a next step that was made ready, and the first two never start it.
    for spec, script in itertools.product(plan_specs(), ("exit 1", f"sleep {FOREVER}", "exit 0")):
        box = await worker.create(name, spec)
        steps = [Step(("sh", "-c", each), "/", 64, MB, required=True) for each in ("true", script, "true")]
        process = await box.spawn("plan", Plan(tuple(steps), {}, {}, FOREVER, 0, 0))
        await (read if "sleep" in script else finish)(process)
        worker.destroy(name)


async def test_many_sandboxes_leave_nothing_behind():
    async def is_empty():
        return await worker.statistics() == Statistics()

    async def holds_no_more():
        return holdings(real) == before

    with RealWorker() as real:
        async with real.connected() as worker:
            await run(await worker.create("first", sandbox_spec()), "exit 0")
            worker.destroy("first")
            for spec in plan_specs():  # Their roots stay mounted.
                await worker.create("first", spec)
                worker.destroy("first")
            await until(is_empty)
            before = holdings(real)
            await worker.configure(Settings(FOREVER, spares=2))
            async with trio.open_nursery() as nursery:
                for number in range(10):
                    nursery.start_soon(use_sandboxes, worker, f"box{number}")
            await worker.configure(Settings(FOREVER, spares=0))
            await until(is_empty)
            # The threads of downloads and of floods close their own descriptors.
            with trio.move_on_after(10):
                await until(holds_no_more)
            assert holdings(real) == before | {"cgroups": [], "folders": [], "children": []}


# Starting


async def test_a_worker_that_cannot_start_says_why_before_its_socket_closes():
    with RealWorker("missing") as real:
        real.start()
        with suppress(OSError, WorkerGone), real.process.connect() as sock:
            await Connection.over(sock).greet(1)
        assert "'missing' is not installed" in real.process.last_words()

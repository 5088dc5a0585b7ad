"""The profile DEV on the real worker. It needs only busybox, so the booted guest runs it on cgroup v2 too."""

import math
import os
import shutil

import pytest

from pinfold.protocols.ids import new_id
from pinfold.protocols.worker.errors import HostDiskFull, StartError
from pinfold.protocols.worker.specs import (
    DEV_MOUNTS,
    ROOT,
    Layer,
    ProcessSpec,
    SandboxSpec,
    SecurityProfile,
    TerminalSize,
)
from tests.support.real_worker import SHAPE, busybox, digest_of, finish, run, spawn


async def create(worker, **fields):
    spec = SandboxSpec(
        "tenant", digest_of(busybox().manifest), SHAPE, DEV_MOUNTS, SecurityProfile.DEV, 0, **fields
    )
    return await worker.create(new_id("run"), spec)


async def test_a_sandbox_outlives_its_processes_and_another_starts_from_its_layer(worker, real):
    box = await create(worker, login="user")
    await run(box, "echo kept > /etc/note; sleep 999 &", user="root")
    _, exit = await finish(await spawn(box, "dd if=/dev/zero of=/dev/null bs=200M count=1"))
    assert exit.ending == "out_of_memory"
    assert await run(box, "id -un; pidof sleep | wc -w") == b"user\n1\n"

    sized = ProcessSpec(("stty", "size"), {}, "/", math.inf, terminal=TerminalSize(90, 20), journal=True)
    await (process := await box.spawn("terminal", sized)).wait()
    assert [piece.data for piece in (await process.follow(0)).pieces] == [b"20 90\r\n"]

    stream, layer = await box.get(ROOT.path, Layer(), 0), b""
    while data := await stream.receive():
        layer += data
    stream.close()
    other = await create(worker, saved_root=real.add_blob(layer), login="user")
    reading = ProcessSpec(("read", "/etc/note"), {}, "/", math.inf, file_tool=True)
    await other.spawn("read", reading)
    stdio = await other.stdio("read")
    assert [await stdio.receive(), await stdio.receive()] == [b"kept\n", b""]
    stdio.close()


async def test_a_user_is_looked_up_anew_once_the_guest_has_changed_its_tables(worker):
    box = await create(worker)
    assert [await run(box, "id -u", user=user) for user in (None, "7", None)] == [b"0\n", b"7\n", b"0\n"]
    await run(box, "echo root:x:0:0::/tmp:/bin/sh > /etc/passwd")
    assert await run(box, "echo $HOME") == b"/tmp\n"


async def test_a_sandbox_that_cannot_start_is_not_blamed_on_the_host(worker, real):
    with pytest.raises(StartError, match="not a valid tar"):
        await create(worker, saved_root=real.add_blob(b"damaged" * 1000))


async def test_saved_files_that_the_disk_has_no_room_for_are_not_unpacked(worker, real):
    digest = real.add_blob(b"huge")
    os.truncate(real.folder / "blobs" / digest.removeprefix("sha256:"), shutil.disk_usage(real.folder).total)
    with pytest.raises(HostDiskFull, match="would be free"):
        await create(worker, saved_root=digest)

"""The profile SESSION on the real worker. It needs only busybox, so the booted guest runs it on cgroup v2 too."""

import math
import signal

import pytest

from pinfold.protocols.worker.errors import StartError
from pinfold.protocols.worker.specs import ProcessSpec, SecurityProfile, TerminalSize
from tests.support.real_worker import FOREVER, SHAPE, create, finish, read, run, spawn

OWN_MEMORY_LIMIT = (
    "cat /sys/fs/cgroup/memory/memory.limit_in_bytes 2>&- || "
    "cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max"
)


async def test_processes_come_and_go_beside_the_agent_as_its_user_and_die_with_it(worker):
    box = await create(worker, profile=SecurityProfile.SESSION)
    agent = await spawn(box, f"{OWN_MEMORY_LIMIT}; exec sleep {FOREVER}", survives_oom_kills=True)
    assert int((await read(agent)).data) == SHAPE.memory_mb << 20
    assert await run(box, "id -u; grep CapBnd /proc/self/status") == b"65532\nCapBnd:\t0000000000000000\n"
    _, exit = await finish(await spawn(box, "dd if=/dev/zero of=/dev/null bs=200M count=1"))
    assert exit.ending == "out_of_memory"
    with pytest.raises(StartError, match="agent's user"):
        await (await spawn(box, "true", user="root")).wait()

    script = f"stty size; exec sleep {FOREVER}"
    size = TerminalSize(90, 20)
    shell = await box.spawn(
        "shell", ProcessSpec(("sh", "-c", script), {}, "/", math.inf, terminal=size, journal=True, note=b"x")
    )
    assert [piece.data for piece in (await shell.follow(0)).pieces] == [b"20 90\r\n"]
    assert (await box.list_processes())[-1].pid > 1

    await agent.signal(signal.SIGTERM)
    assert (await agent.wait()).signal == signal.SIGTERM
    assert (await shell.wait()).signal == signal.SIGKILL

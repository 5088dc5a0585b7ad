import signal
import subprocess

import pytest

from tests.support.daemon import LAUNCHER, eventually
from tests.support.mcp_host import OPENING, ask, connect

pytestmark = pytest.mark.slow


def reasons(client):
    return [each.reason and each.reason.code for each in client.sandboxes.list().items]


async def test_the_official_client_works_in_a_sandbox_that_goes_with_it(daemon, client):
    async with connect(daemon.environment(client.link.token), "--memory-mb=128") as host:
        names = {tool.name for tool in (await host.list_tools()).tools}
        assert names == {"run_code", "run_command", "read_file", "write_file", "list_files"}
        assert reasons(client) == []
        await ask(host, "run_code", code="x = 6")
        assert await ask(host, "run_code", code="print('a'); x * 7") == (False, "a\n", "42")
        failed, text = await ask(host, "run_code", code="y")
        assert (failed, "NameError" in text) == (True, True)

        await ask(host, "write_file", path="d/a", content="a" + "é" * 20_000)
        assert await ask(host, "run_command", command="wc -c < d/a; exit 3") == (
            True,
            "40001\n",
            "[exit status 3]",
        )
        assert await ask(host, "list_files", path="d") == (False, "file\t40001\t/workspace/d/a")
        _, first, more = await ask(host, "read_file", path="d/a")
        assert more == "[There is more, at offset 29999.]"
        assert first + (await ask(host, "read_file", path="d/a", offset=29999))[1] == "a" + "é" * 20_000
        assert "There is no" in (await ask(host, "read_file", path="none"))[1]
        assert len((await ask(host, "run_command", command="seq 100000"))[1]) < 31_000
        fake = "class A: _repr_png_ = lambda self: 'no image'; __repr__ = lambda self: 'an A'\nA()"
        assert await ask(host, "run_code", code=fake) == (False, "an A")

        client.sandboxes.remove(client.sandboxes.list().items[0].id)
        assert "gets a new one" in (await ask(host, "run_code", code="x"))[1]
        assert await ask(host, "list_files") == (False, "[Empty]")
    assert reasons(client) == ["removed", "removed"]


@pytest.mark.system
@pytest.mark.parametrize(("number", "reason"), [(signal.SIGTERM, "removed"), (signal.SIGKILL, "expired")])
def test_the_sandbox_goes_however_the_server_ends(daemon, client, number, reason):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [LAUNCHER, "mcp", "--memory-mb=128", "--linger=3"]
    with subprocess.Popen(command, env=daemon.environment(client.link.token), **pipes) as server:
        print(OPENING, end="", file=server.stdin, flush=True)
        assert "exit status 0" in server.stdout.readline() + server.stdout.readline()
        first = client.sandboxes.list().items[0]
        eventually(lambda: client.sandboxes.get(first.id).expires_at > first.expires_at)
        server.send_signal(number)
        assert server.wait() == -number
    assert eventually(lambda: reasons(client)[0]) == reason

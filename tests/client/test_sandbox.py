import asyncio

import pytest
import trio

from pinfold import AsyncClient, AsyncSandbox, Problem, Sandbox

SMALL = {"memory_mb": 128, "disk_mb": 64}


def states(client):
    return [each.state for each in client.sandboxes.list().items]


def test_a_sandbox_lasts_as_long_as_its_block(client):
    with pytest.raises(ZeroDivisionError), Sandbox(client, env={"A": "é"}, **SMALL) as box:  # noqa: PT012
        assert box.info().resources.memory_mb == 128
        box.write_file("a/b.txt", "one")
        box.run_code("text = open('a/b.txt').read()")
        assert box.run_code("text * 2").text == "'oneone'"
        assert box.run_code("text", context="other").error.name == "NameError"
        assert box.exec("cat > c; printf $A", stdin=b"\xff").stdout.text == "é"
        assert box.read_file("c") == b"\xff"
        box.remove_file("a")
        assert [entry.path for entry in box.list_files().items] == ["/workspace/c"]
        box.signal(process := box.start(["sleep", "999"]).id, 9)
        assert [event.data["signal"] for event in box.events(process)] == [9]
        raise ZeroDivisionError
    assert states(client) == ["ended"]


def test_one_that_is_kept_is_found_by_its_id_resumed_and_left(client, monkeypatch):
    with Sandbox(client, keep=True, **SMALL) as first:
        first.write_file("a", b"")
        assert first.pause().state == "paused"
    monkeypatch.setenv("PINFOLD_URL", client.link.url)
    monkeypatch.setenv("PINFOLD_TOKEN", client.link.token)
    with Sandbox(id=first.id) as again:
        assert again.read_file("a") == b""
        assert again.snapshot("kept").startswith("localhost/kept@sha256:")
    assert states(client) == ["running"]


def test_mistakes_are_named_and_leave_nothing_running(client):
    with pytest.raises(TypeError, match="no option 'memory'"):
        Sandbox(client, memory=1)
    with pytest.raises(RuntimeError, match="`with`"):
        Sandbox(client).info()
    with pytest.raises(Problem), Sandbox(client, workspace={"text": "no tar"}, **SMALL):
        pass
    assert set(states(client)) <= {"ended"}


async def test_a_cancelled_block_still_removes_its_sandbox(client):
    async with AsyncClient(client.link.url, client.link.token) as own:
        with trio.CancelScope() as scope:
            async with AsyncSandbox(own, **SMALL) as box:
                assert (await box.run_code("6 * 7")).text == "42"
                scope.cancel()
                await box.exec("sleep 999")
    assert states(client) == ["ended"]


def test_it_works_under_asyncio(client):
    async def main():
        async with AsyncClient(client.link.url, client.link.token) as own, AsyncSandbox(own, **SMALL) as box:
            await box.run_code("n = 0")
            return await asyncio.gather(*(box.run_code("(n := n + 1)") for _ in range(3)))

    assert sorted(result.text for result in asyncio.run(main())) == ["1", "2", "3"]
    assert states(client) == ["ended"]

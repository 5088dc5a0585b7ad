import inspect
from collections.abc import AsyncIterator, Iterator

import pytest
import trio

from pinfold import AsyncClient, Content, Problem, Run


def sh(script):
    return ["sh", "-c", script]


def test_one_call_gives_whole_streams_and_outputs(client):
    data = bytes(range(256)) * 1000
    done = client.run(
        sh("cat; cat in/a >&2; echo x > out; exit 3"), stdin=data, files={"in/a": "é"}, outputs=["out"]
    )
    assert (done.ending, done.exit_code, done.passed) == ("exited", 3, False)
    assert (done.stdout, done.stderr, done.outputs) == (data, "é".encode(), {"out": b"x\n"})
    assert client.run(["cat"], stdin=Content(blob=done.run.evidence[0].content_hash), expect="x").passed


def test_its_memory_is_the_ask_and_not_the_shapes(client):
    assert client.run(["python3", "-c", "b'x' * (100 << 20)"], memory_mb=64).ending == "out_of_memory"


def test_a_misspelt_option_is_named(client):
    with pytest.raises(TypeError, match="no option 'timeout'"):
        client.run(["true"], timeout=1)


def test_a_path_in_place_of_data_is_named(client, tmp_path):
    with pytest.raises(TypeError, match="not PosixPath"):
        client.run(["cat"], stdin=tmp_path)


@pytest.mark.slow
def test_many_programs_come_back_in_order_through_a_queue_that_is_shorter_than_a_batch(daemon, monkeypatch):
    # Waiting for its own runs takes none of its patience.
    monkeypatch.setattr("pinfold.programs.RESUME_SECONDS", 0)
    client, counts = daemon.tenant(max_queued=3, max_leases=1), []
    done = client.run_many(
        ({"command": sh(f"echo {n}")} for n in range(7)), progress=lambda n, _: counts.append(n)
    )
    assert ([int(each.stdout) for each in done], counts) == (list(range(7)), list(range(1, 8)))


@pytest.mark.slow
def test_it_waits_out_a_rate_limit(daemon):
    done = daemon.tenant(requests_per_second=2).run_many({"command": sh(f"echo {n}")} for n in range(4))
    assert [int(each.stdout) for each in done] == list(range(4))


def test_an_interrupt_cancels_what_is_unfinished(client):
    def interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.run_many([{"command": sh(f"sleep {n}")} for n in (0, 999)], progress=interrupt)
    assert sorted(run.outcome.ending for run in client.runs.list().items) == ["cancelled", "exited"]


async def test_the_async_client_runs_programs_and_cancels_them_when_it_is_cancelled(client):
    async with AsyncClient(client.link.url, client.link.token) as other:
        assert (await other.run(sh("echo hi"))).stdout == b"hi\n"
        with pytest.raises(Problem, match="cpu_seconds"):
            await other.run(["true"], cpu_seconds=-1)
        with trio.CancelScope() as scope:
            await other.run_many(
                [{"command": sh(f"sleep {n}")} for n in (0, 999)], progress=lambda *_: scope.cancel()
            )
        assert inspect.signature(other.runs.evidence).return_annotation == AsyncIterator[bytes]
    assert len(client.runs.list(ending="cancelled").items) == 1


def test_a_methods_signature_names_what_it_gives(client):
    methods = client.runs.get, client.runs.log, client.runs.evidence, client.sessions.read_files
    assert [inspect.signature(m).return_annotation for m in methods] == [Run, bytes, *[Iterator[bytes]] * 2]

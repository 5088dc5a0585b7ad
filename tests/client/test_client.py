import asyncio
import io
import socket
from itertools import pairwise

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from pinfold import AsyncClient, Client, CommandRequest, Content, Limits, Problem, Unreachable
from pinfold.asks import EventReader
from tests.support.guests import request


@pytest.mark.parametrize("library", ["trio", "asyncio"])
def test_the_async_client_does_what_the_blocking_one_does(client, library):
    async def use():
        async with AsyncClient(client.link.url, client.link.token) as awaited:
            blob = (await awaited.blobs.upload(io.BytesIO(b"hi"))).blob
            run = await awaited.runs.submit(
                CommandRequest(command=["cat"], stdin=Content(blob=blob), limits=Limits(vcpu=0.5))
            )
            types = [event.type async for event in awaited.runs.events(run.id)]
            with pytest.raises(Problem, match="no run"):
                await awaited.runs.get("missing")
            return run.shape, types[-1], await awaited.runs.log(run.id)

    assert (trio.run(use) if library == "trio" else asyncio.run(use())) == ("standard-1", "finished", b"hi")


@pytest.mark.parametrize("name", ["..", ".", "", "a/b", "?limit=1", "#", "é %"])
def test_a_name_never_changes_the_route(client, name):
    client.runs.submit(request("true"), wait=60)
    with pytest.raises(Problem) as refused:
        client.runs.get(name)
    assert refused.value.status == 404


def test_a_token_pasted_with_a_newline_works_and_a_broken_one_is_named(daemon):
    assert daemon.client(f" {daemon.token}\r\n").tokens.identity().tenant.name == "default"
    with pytest.raises(Problem, match="Copy it again"):
        Client(daemon.url, daemon.token[:9] + "\n" + daemon.token[9:])


def test_a_daemon_that_does_not_answer_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with Client(url, "token") as client, pytest.raises(Unreachable, match=url):
            client.runs.list()


def test_an_event_over_the_limit_is_refused_and_not_dropped(monkeypatch):
    monkeypatch.setattr("pinfold.asks.MAX_EVENT_BYTES", 20)
    with pytest.raises(Problem, match="over 20 bytes"):
        EventReader().feed(b"id: 1\nevent: a\ndata: " + b"1" * 20)


@given(st.lists(st.integers(0, 80)))
def test_events_are_the_same_however_the_bytes_are_cut(cuts):
    wire = ':\n\nid: 1\nevent: a\ndata: "x\u2028: y"\n\n:\n\nid: 2\nevent: b\ndata: {}\n\nid: 3\nev'.encode()
    reader, edges = EventReader(), [0, *sorted(cuts), len(wire)]
    events = [event for start, end in pairwise(edges) for event in reader.feed(wire[start:end])]
    assert [(e.id, e.type, e.data) for e in events] == [(1, "a", "x\u2028: y"), (2, "b", {})]

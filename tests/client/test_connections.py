"""The blocking client, against a server that misbehaves as a proxy or a dying daemon may."""

import io
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest

from pinfold import Problem, Unreachable, connections
from pinfold.asks import Ask
from pinfold.link import Link
from pinfold.wire import SyncWire

ASK = Ask("GET", "/v1/thing", bytes)
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
REFUSAL = b'{"type": "about:blank", "title": "Too large", "status": 413, "code": "too_large", "detail": "Send less."}'


@contextmanager
def serving(*replies_by_connection, prefix=""):
    """Each connection gets its replies, one for each request's head, and is then closed."""
    heads, hung_up = [], threading.Semaphore(0)

    def answer(connection, replies):
        with suppress(ConnectionError), connection, connection.makefile("rb") as lines:
            for reply in replies:
                heads.append(b"".join(iter(lambda: lines.readline().strip(b"\r\n"), b"")))
                connection.sendall(reply)
        hung_up.release()

    def accept():
        with suppress(OSError):  # The test may be over before this is reached.
            for replies in replies_by_connection:
                threading.Thread(target=answer, args=(server.accept()[0], replies), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=accept, daemon=True).start()
        wire = SyncWire(Link(f"http://127.0.0.1:{server.getsockname()[1]}{prefix}", "token"))
        try:
            yield wire, heads, hung_up
        finally:
            wire.close()


def test_a_connection_is_kept_until_the_server_closes_it():
    with serving([OK, OK], [OK.replace(b"ok", b"no")]) as (wire, _, hung_up):
        assert [wire.send(ASK), wire.send(ASK)] == [b"ok", b"ok"]
        hung_up.acquire()
        assert wire.send(ASK) == b"no"


def test_one_that_was_idle_for_long_is_not_used(monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", -1)
    with serving([OK, b""], [OK]) as (wire, _, _):
        assert [wire.send(ASK), wire.send(ASK)] == [b"ok", b"ok"]


def test_one_whose_reply_was_left_unread_is_not_used():
    with serving([OK[:-1], b""], [OK]) as (wire, _, _):
        chunks = wire.chunks(ASK)
        assert next(chunks) == b"o"
        chunks.close()
        assert wire.send(ASK) == b"ok"


@pytest.mark.parametrize(
    "reply",
    [b"", b"hello\r\n", OK[:-1], b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n"],
)
def test_a_reply_that_breaks_off_is_no_answer(reply):
    with serving([reply]) as (wire, _, _), pytest.raises(Unreachable):
        wire.send(ASK)


def test_a_stream_that_falls_silent_is_no_answer():
    with serving([OK[:-1], b""]) as (wire, _, _), pytest.raises(Unreachable, match="timed out"):
        list(wire.chunks(ASK, 0.05))


@pytest.mark.parametrize("form", [bytes, io.BytesIO])
def test_a_refusal_is_read_though_the_upload_was_cut(form):
    head = b"HTTP/1.1 413 No\r\nRetry-After: 3\r\nContent-Length: %d\r\n\r\n" % len(REFUSAL)
    with serving([head + REFUSAL]) as (wire, _, _), pytest.raises(Problem) as caught:
        wire.send(Ask("POST", "/v1/blobs", bytes, upload=form(bytes(32 << 20))))
    assert (caught.value.code, caught.value.retry_after) == ("too_large", 3)


def test_an_upload_may_be_held_up_for_longer_than_connecting_may_take(monkeypatch):
    monkeypatch.setattr(connections, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection, connection.makefile("rb") as request:
                while request.readline().strip():
                    pass
                request.read(32 << 20)
                connection.sendall(OK)

        threading.Timer(0.5, answer).start()
        with closing(SyncWire(Link(f"http://127.0.0.1:{server.getsockname()[1]}", "token"))) as wire:
            assert wire.send(Ask("POST", "/v1/blobs", bytes, upload=bytes(32 << 20))) == b"ok"


def test_a_closed_client_connects_again():
    with serving([OK], [OK]) as (wire, _, _):
        assert wire.send(ASK) == b"ok"
        wire.close()
        assert wire.send(ASK) == b"ok"


def test_a_file_that_cannot_be_read_is_not_blamed_on_the_daemon(tmp_path):
    with (
        serving([b"", b""]) as (wire, _, _),
        (tmp_path / "file").open("wb") as file,
        pytest.raises(io.UnsupportedOperation),
    ):
        wire.send(Ask("POST", "/v1/blobs", bytes, upload=file))


def test_a_urls_own_path_and_a_query_of_any_text_are_sent():
    with serving([OK], prefix="/a b/") as (wire, heads, _):
        wire.send(Ask("GET", "/v1/thing", bytes, query={"label": ["é=&", "b"], "all": True, "cursor": None}))
    assert heads[0].startswith(b"GET /a%20b/v1/thing?label=%C3%A9%3D%26&label=b&all=true HTTP/1.1")


@pytest.mark.parametrize("url", ["http://127.0.0.1:port", "http://127.0.0.1 :1", "unix:" + "/long" * 40])
def test_an_address_that_is_none_is_named(url):
    with pytest.raises(Unreachable, match=url):
        SyncWire(Link(url, "token")).send(ASK)


@pytest.mark.slow
def test_the_commands_that_talk_to_a_daemon_load_no_event_loop():
    """Each of these would add a tenth of a second or more to every command."""
    groups = "runs.run, runs.runs, sandboxes.sandbox, sessions.session, harnesses.harness, contracts.verifier"
    imports = ", ".join(f"pinfold.cli.{group}" for group in groups.split(", "))
    script = f"import sys, {imports}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert not {"httpx", "trio", "asyncio", "rich.console", "pinfold.daemon"} & set(loaded)

"""Raw connections that ask for something, and read it slowly or not at all."""

import json
import socket


def ask(daemon, token, path, body=None, key=None):
    """The socket, with the request sent. HTTP/1.0, so the reply has no chunk framing and ends with a close."""
    if daemon.url.startswith("unix:"):
        reader, address = socket.socket(socket.AF_UNIX), daemon.url.removeprefix("unix:")
    else:
        host, _, port = daemon.url.removeprefix("http://").partition(":")
        reader, address = socket.socket(), (host, int(port))
    reader.connect(address)
    content = b"" if body is None else json.dumps(body).encode()
    lines = [
        f"{'POST' if content else 'GET'} {path} HTTP/1.0",
        "Host: pinfold",
        f"Authorization: Bearer {token}",
        f"Content-Length: {len(content)}",
        *([f"Idempotency-Key: {key}"] if key else []),
    ]
    reader.sendall("\r\n".join([*lines, "", ""]).encode() + content)
    return reader


def status(reader):
    return int(reader.recv(12, socket.MSG_WAITALL)[9:])


def rest(reader):
    """The body, after `status`."""
    with reader, reader.makefile("rb") as file:
        return file.read().partition(b"\r\n\r\n")[2]


def large_check(number=0):
    """A check whose result has 1.9 MB."""
    result = f"dict(result='refuted', findings=['{number} ' + 'x' * 1900] * 1000)"
    script = f"import json; json.dump({result}, open('/output/result.json', 'w'))"
    return {"kind": "check", "script": script, "limits": {"vcpu": 0.5}}

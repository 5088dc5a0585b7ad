"""Real NATS servers that run from Pinfold's generated files, and workers enrolled in them with no daemon."""

import secrets
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pinfold.daemon.areas.workers.accounts import push_accounts
from pinfold.protocols.fleet.authority import Authority
from pinfold.protocols.fleet.join import JoinToken
from pinfold.protocols.fleet.nodes import CONFIG_NAME, node_files
from tests.support.daemon import eventually

PROGRAM = shutil.which("nats-server") or "/usr/sbin/nats-server"


def free_addresses(count, host="127.0.0.1"):
    """The port after each is free too, for a cluster's routes. None is in the range that outgoing connections take."""
    found = []
    with ExitStack() as held:
        while len(found) < count:
            port = 10_000 + 2 * secrets.randbelow(10_000)
            with suppress(OSError):
                for each in (port, port + 1):
                    held.enter_context(socket.socket()).bind((host, each))
                found.append(f"{host}:{port}")
    return tuple(found)


class Node:
    """One server, in a folder that holds its files. `prefix` goes before its command, such as `nsenter`."""

    def __init__(self, folder, prefix=()):
        self.folder, self.prefix = Path(folder), list(prefix)
        self.process = None

    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        with (self.folder / "log").open("wb") as log:
            command = [*self.prefix, PROGRAM, "-c", CONFIG_NAME]
            self.process = subprocess.Popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stderr=log)
        eventually(lambda: "Server is ready" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log()
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()


def await_routes(nodes):
    """Until each has been connected to all the others. A server drops the second of two routes to one peer."""

    def routes(log):
        return log.count("Route connection created") - log.count("Router connection closed")

    eventually(lambda: all(routes(node.log()) == len(nodes) - 1 for node in nodes))


@dataclass(frozen=True)
class Enrolled:
    id: str
    #: What `pinfold worker add` would give.
    worker: JoinToken
    #: The daemon's, in the same account.
    daemon: JoinToken


class Nats:
    """`with Nats(3) as cluster` starts three servers. `host` is an address of the tests' own namespace."""

    def __init__(self, count=1, *, host="127.0.0.1", authority=None):
        self.authority = authority or Authority(secrets.token_bytes(32))
        self.servers = free_addresses(count, host)
        self.folder = Path(tempfile.mkdtemp(prefix="pinfold-test-nats-"))
        self.nodes = [Node(self.folder / str(index)) for index in range(count)]
        for node, server in zip(self.nodes, self.servers, strict=True):
            node.folder.mkdir()
            for name, text in node_files(self.authority, server, self.servers).items():
                (node.folder / name).write_text(text)

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            for node in self.nodes:
                node.start()
            await_routes(self.nodes)
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        shutil.rmtree(self.folder)

    def _push(self, jwt):
        # On a thread, since the caller may be inside an event loop.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(push_accounts, self.authority.system_token(self.servers), [jwt]).result()

    def enrol(self, name="worker"):
        id = f"wrk_{secrets.token_hex(8)}"
        self._push(self.authority.account_jwt(id))
        return Enrolled(id, *(self.authority.join_token(id, name, self.servers) for _ in range(2)))

    def revoke(self, enrolled):
        self._push(self.authority.account_jwt(enrolled.id, revoked=True))

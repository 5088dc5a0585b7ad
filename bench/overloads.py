"""What one tenant can do within its limits that is large. Each function takes a scale, and has its own daemon."""

import os
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from sqlite3 import connect

from bench.bystander import SMALL, WATCH_SECONDS, Bystander
from bench.caller import WAIT, Caller
from bench.report import Row
from pinfold import Client, Problem
from pinfold.daemon.config.host import QuotaSettings, SchedulerSettings
from pinfold.protocols.api.webhooks import MAX_WEBHOOKS
from pinfold.protocols.oci.manifests import OCI_MANIFEST
from tests.support import readers
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon, eventually
from tests.support.guests import QUICK, request, running
from tests.support.images import entry, pack, tar

#: Leases and memory to spare, even with 2 GB, so that what is measured is the daemon and not its queue.
CONFIG = """
[scheduler]
max_leases = 128
max_leases_per_runner = 128
cpu_overcommit = 64

[shapes.tiny]
vcpu = 1
memory_mb = 24
disk_mb = 512

[shapes.small]
vcpu = 1
memory_mb = 128
disk_mb = 512

[shapes.basic]
vcpu = 1
memory_mb = 1024
disk_mb = 4000
"""
MAX_STREAMS = QuotaSettings().max_streams
TRUE = {"kind": "command", "command": ["true"]}
LOG_EVENTS = 630_000


@contextmanager
def _scene(
    config: str = "", kind: type[Daemon] = Daemon, **options: bool
) -> Iterator[tuple[Daemon, Client, Bystander]]:
    with kind(CONFIG + config, tcp=True, **options) as daemon:
        daemon.start()
        yield daemon, daemon.tenant(max_leases=45), Bystander(daemon)


def _anew(client: Client) -> Client:
    return Client(client.link.url, client.link.token)


def _agent(client: Client, shape: str = "small") -> str:
    return published(client, verified_profile(client, release_of(SCRIPTED_AGENT)), shape=shape)


def _read_all(sockets: list[socket.socket]) -> None:
    buffer = bytearray(1 << 20)
    with selectors.DefaultSelector() as selector:
        for reader in sockets:
            assert readers.status(reader) in (200, 201)
            selector.register(reader, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                if not key.fileobj.recv_into(buffer):
                    selector.unregister(key.fileobj)


def _long_log(client: Client, events: int) -> str:
    talk = Talk(client, _agent(client))
    talk.start(f"for n in range({events}): say(str(n))")
    eventually(lambda: time.sleep(0.2) or client.sessions.get(talk.id).state != "busy", 600)
    assert talk.close().end.reason == "closed"
    return talk.id


class _OnSmallDisk(Daemon):
    """Its data and its sandboxes share 1 GB."""

    def command(self) -> list[str]:
        disk, owner = self.folder / "disk", self.account.uid
        steps = [f"mkdir {disk}", f"mount -t tmpfs -o size=1g none {disk}"]
        for name in ("data", "scratch"):
            steps += [f"install -d -o {owner} {disk}/{name} {self.state_dir}/{name}"]
            steps += [f"mount --bind {disk}/{name} {self.state_dir}/{name}"]
        return ["unshare", "--mount", "sh", "-c", " && ".join([*steps, 'exec "$@"']), "-", *super().command()]


def disk(scale: float) -> list[Row]:
    with _scene("[sandbox]\nmin_free_mb = 128", _OnSmallDisk, fresh=True) as (daemon, client, bystander):
        patient = daemon.tenant(max_leases=1)
        holder = running(patient)
        queued = patient.runs.submit_batch([TRUE] * int(min(1000, 1000 * scale))).runs

        def upload() -> None:
            own, block = _anew(client), os.urandom(8 << 20)
            with suppress(Problem):
                while True:
                    own.blobs.upload(os.urandom(8) + block)
            time.sleep(3)

        bystander.watch(upload)
        patient.runs.cancel(holder.id)
        deadline = time.monotonic() + 120
        for run in queued:
            outcome = patient.runs.get(run.id, wait=max(0, deadline - time.monotonic())).outcome
            bystander.harmed += outcome is None or outcome.exit_code != 0
        stored = client.tokens.identity().tenant.usage.stored_bytes >> 20
        return bystander.rows(
            f"Uploads until it is refused, at {stored} MB, with {len(queued):,} runs queued"
        )


def streams(scale: float) -> list[Row]:
    count = min(MAX_STREAMS, int(50 * scale))
    with _scene() as (daemon, client, bystander):
        talk = Talk(client, _agent(client))

        def stall() -> None:
            _anew(client).sessions.prompt(talk.id, "#" + "x" * 15_000_000)
            path = f"/v1/sessions/{talk.id}/events"
            sockets = [readers.ask(daemon, client.link.token, path) for _ in range(count)]
            assert {readers.status(reader) for reader in sockets} == {200}
            time.sleep(min(WATCH_SECONDS, 3 + count / 25))

        bystander.watch(stall)
        return bystander.rows(f"A 15 MB prompt, and {count} streams that are not read")


def tars(scale: float) -> list[Row]:
    count = int(45 * scale)
    with _scene() as (daemon, client, bystander):
        blob = client.blobs.upload(tar(*(entry(f"{n // 100}/{n}", b"x") for n in range(20_000)))).blob
        body = {"agent": _agent(client, "tiny"), "workspace": {"blob": blob}}
        # It has no time to spare for waiting on its input.
        program = request(
            "sleep 4; cat > /dev/null",
            stdin={"blob": bystander.client.blobs.upload(bytes(8 << 20)).blob},
            limits=SMALL | {"timeout_seconds": 5},
            labels={"slow": "yes"},
        )

        def open_sessions() -> None:
            sockets = [
                readers.ask(daemon, client.link.token, "/v1/sessions?wait=600", body) for _ in range(count)
            ]
            time.sleep(2)
            _anew(bystander.client).runs.submit(program)
            _read_all(sockets)

        bystander.watch(open_sessions)
        [slow] = bystander.client.runs.list(labels=program["labels"]).items
        bystander.harmed += bystander.client.runs.get(slow.id, wait=60).outcome.exit_code != 0
        return bystander.rows(f"{count} sessions at once, each with 20,000 files")


def replies(scale: float) -> list[Row]:
    count, batch = int(10 * scale), {"runs": [readers.large_check()] * int(min(100, 100 * scale))}
    with _scene() as (daemon, _, bystander):
        token, path = daemon.tenant(max_leases=4).link.token, "/v1/runs/batch?wait=600"
        _read_all([readers.ask(daemon, token, path, batch, "key")])
        bystander.watch(
            lambda: _read_all([readers.ask(daemon, token, path, batch, "key") for _ in range(count)])
        )
        return bystander.rows(f"{count} repeats at once of {len(batch['runs'])} checks with 1.9 MB results")


def replay(scale: float) -> list[Row]:
    count, events = min(MAX_STREAMS, int(300 * scale)), int(LOG_EVENTS * min(1, scale))
    with _scene() as (daemon, client, bystander):
        path = f"/v1/sessions/{_long_log(client, events)}/events"
        bystander.watch(
            lambda: _read_all([readers.ask(daemon, client.link.token, path) for _ in range(count)])
        )
        return bystander.rows(f"A log of {events:,} events replayed to {count} readers")


def pull(scale: float) -> list[Row]:
    count = min(SchedulerSettings().max_queued_per_tenant, int(14_000 * scale)) // 1000 * 1000
    image, fail = pack({"/a": "a"}, base=None), threading.Event()

    class Registry(BaseHTTPRequestHandler):
        """It has the manifest, and keeps the daemon waiting for blobs that it then does not have."""

        def do_GET(self) -> None:
            body = image.manifest if "/manifests/" in self.path else b""
            if "/blobs/" in self.path:
                fail.wait()
            self.send_response(404 if "/blobs/" in self.path else 200)
            self.send_header("Content-Type", OCI_MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        with _scene(f'[images]\nplain_http = ["{address}"]\nstall_seconds = 3600') as (
            daemon,
            client,
            bystander,
        ):
            caller, runs = (
                Caller(daemon, client.link.token),
                [TRUE | {"image": f"{address}/a/b@{image.digest}"}],
            )
            for _ in range(count // 1000):
                caller.call("/v1/runs/batch", {"runs": runs * 1000})
            last = caller.reply["runs"][-1]["id"]
            assert client.runs.get(last).waiting_for.code == "image"
            bystander.watch(lambda: _anew(client).runs.get(last, wait=600), begin=fail.set)
            assert client.runs.list(ending="failed_to_start", limit=1).items
            server.shutdown()
            return bystander.rows(f"{count:,} runs wait on a pull that fails")


def batches(scale: float) -> list[Row]:
    count = max(1, int(scale))
    with _scene() as (daemon, _, bystander):
        client = daemon.tenant(max_leases=1)
        running(client)

        def batch(number: int) -> dict[str, object]:
            files = (
                [{"filename": f"f{n}", "text": f"{number} {run} {n}"} for n in range(25)]
                for run in range(1000)
            )
            return {"runs": [TRUE | {"files": each} for each in files]}

        bodies = [batch(number) for number in range(count)]

        def submit() -> None:
            with ThreadPoolExecutor(count) as pool:
                list(
                    pool.map(
                        lambda body: Caller(daemon, client.link.token).call("/v1/runs/batch", body), bodies
                    )
                )

        bystander.watch(submit)
        return bystander.rows(f"{count} batches at once of 1,000 runs with 25 files each")


def sweep(scale: float) -> list[Row]:
    events = int(LOG_EVENTS * min(1, scale))
    with _scene("[retention]\nsweep_seconds = 0.5") as (daemon, client, bystander):
        session = _long_log(client, events)

        def until_gone() -> None:
            with closing(connect(f"file:{daemon.state_dir}/data/pinfold.db?mode=ro", uri=True)) as db:
                while db.execute("SELECT 1 FROM events WHERE stream = ? LIMIT 1", (session,)).fetchall():
                    time.sleep(0.1)

        config = f"{CONFIG}[retention]\nsweep_seconds = 0.5\ndays = {2 / 86400}"
        bystander.watch(until_gone, begin=lambda: daemon.reload(config))
        assert not client.sessions.list().items
        return bystander.rows(f"A session of {events:,} events is swept")


def _cpu_seconds(daemon: Daemon) -> float:
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def webhooks(scale: float) -> list[Row]:
    count = int(min(200, 200 * scale))
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{dead.getsockname()[1]}"
        with _scene(f'[webhooks]\nallow = ["{address}"]') as (daemon, client, bystander):

            def cpu_for_runs() -> float:
                caller, before = Caller(daemon, client.link.token), _cpu_seconds(daemon)
                for _ in range(count):
                    caller.call(WAIT, TRUE | {"limits": QUICK})
                return _cpu_seconds(daemon) - before

            Caller(daemon, client.link.token).call(WAIT, TRUE | {"limits": QUICK})
            without = cpu_for_runs()
            for number in range(MAX_WEBHOOKS):
                client.webhooks.create({"url": f"http://{address}/{number}"})
            bystander.watch(cpu_for_runs)
            dead_ones = cpu_for_runs()
            detail = f"{dead_ones:.2f} s for {count} runs; without {without:.2f} s"
            return [
                *bystander.rows(f"{MAX_WEBHOOKS} dead webhooks"),
                Row("The daemon's CPU / without them", dead_ones / without, at_most=1.5, detail=detail),
            ]


OVERLOADS: dict[str, Callable[[float], list[Row]]] = {
    each.__name__: each for each in (disk, streams, tars, replies, replay, pull, batches, sweep, webhooks)
}

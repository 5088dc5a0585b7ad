"""The fleet checks of `pinfold doctor`. A worker's trouble is only a note, since this host still works."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.cli.terminal import moment
from pinfold.client import Client
from pinfold.daemon.config.fleet import FleetSettings, find_server
from pinfold.daemon.state import StateDir
from pinfold.isolation.linux.doctor import Finding, Status
from pinfold.link import Unreachable, answers, read_token
from pinfold.protocols.api.workers import MAX_WORKERS, Worker, WorkerState
from pinfold.protocols.problems import Problem

#: The daemon itself waits half as long for its servers.
ANSWER_SECONDS = 30


@contextmanager
def _deadline() -> Iterator[None]:
    """Raise Unreachable if the block takes longer than `ANSWER_SECONDS`.

    The client would wait for ever for a daemon that hangs. This uses an alarm, because no thread may be started before
    the trial sandbox.
    """

    def give_up(*_: object) -> None:
        raise Unreachable(f"It did not answer in {ANSWER_SECONDS} seconds. Read its log, or restart it.")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(ANSWER_SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def _client(state: StateDir) -> Client:
    """Connect to the daemon at PINFOLD_URL, else to the state directory's, else to the local default."""
    if not os.environ.get("PINFOLD_URL") and answers(state.socket):
        return Client(f"unix:{state.socket}", os.environ.get("PINFOLD_TOKEN") or read_token(state.root))
    return Client()


def diagnose_fleet(settings: FleetSettings, state: StateDir) -> Iterator[Finding]:
    if settings.listen:
        try:
            yield Finding("nats-server", Status.OK, " ".join(find_server()) + ".")
        except ValueError as error:
            cause, _, fix = str(error).rpartition(": ")
            yield Finding("nats-server", Status.FAILED, f"fleet.listen is set, but {cause}.", f"{fix}.")
    has_fleet = bool(settings.cluster) or os.path.exists(state.nats)
    if not (has_fleet or os.environ.get("PINFOLD_TOKEN")):
        return
    try:
        with _deadline(), _client(state) as client:
            fleet, workers = client.workers.fleet(), client.workers.list(limit=MAX_WORKERS).items
    except Problem as problem:
        if has_fleet:
            yield Finding("fleet", Status.NOTE, "The daemon was not asked about its workers.", problem.detail)
        return
    servers = ", ".join(fleet.servers)
    if fleet.trouble:
        fix = f"Start a server at {servers}, with the files from `pinfold fleet config`."
        yield Finding("fleet", Status.FAILED, f"No NATS server answers the daemon: {fleet.trouble}.", fix)
    elif servers:
        yield Finding("fleet", Status.OK, f"Workers join at {servers}.")
    for worker in workers:
        yield _judge(worker, servers)


def _judge(worker: Worker, servers: str) -> Finding:
    topic, seen = f"worker {worker.name}", worker.contact
    detail = f"{worker.state.title()}, and has never joined."
    if seen:
        detail = (
            f"{worker.state.title()}, with {seen.vcpu:g} vCPU and {seen.memory_mb} MB. "
            f"Pinfold {seen.version} on {seen.architecture}, last heard at {moment(seen.at)}."
        )
    if worker.trouble:
        return Finding(topic, Status.NOTE, f"{detail} {worker.trouble}")
    if worker.state == WorkerState.AWAY:
        fix = f"Check that `pinfold worker run` is running on its host, and can reach {servers}."
        return Finding(topic, Status.NOTE, detail, fix)
    return Finding(topic, Status.OK, detail)

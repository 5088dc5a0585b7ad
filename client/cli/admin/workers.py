"""`pinfold worker` and `pinfold fleet`. All but `worker run` need an operator's token."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.admin import worker_run
from pinfold.cli.terminal import Json, Limit, moment
from pinfold.client import Client
from pinfold.protocols.api.workers import MAX_WORKERS, Worker, WorkerState
from pinfold.protocols.model import check_filename
from pinfold.protocols.problems import Problem

worker_app = typer.Typer()
fleet_app = typer.Typer()
worker_app.command()(worker_run.run)

POLL_SECONDS = 0.25

COLUMNS: dict[str, Callable[[Worker], object]] = {
    "worker": lambda w: w.name,
    "state": lambda w: w.state,
    "pools": lambda w: ",".join(w.pools),
    "trusted": lambda w: "yes" if w.trusted else "no",
    "leases": lambda w: w.used.leases,
    "vcpu": lambda w: w.contact and f"{w.used.vcpu:g}/{w.contact.vcpu:g}",
    "memory_mb": lambda w: w.contact and f"{w.used.memory_mb}/{w.contact.memory_mb}",
    "version": lambda w: w.contact and w.contact.version,
    "last_contact": lambda w: moment(w.contact.at) if w.contact else "never",
    "trouble": lambda w: w.trouble,
}


def _show(worker: Worker, as_json: bool) -> None:
    terminal.show(worker, as_json, **{name: get(worker) for name, get in COLUMNS.items()})


def _warn_of_servers(client: Client, consequence: str) -> None:
    if trouble := client.workers.fleet().trouble:
        terminal.note(f"No NATS server answers the daemon: {trouble}. {consequence}")


@worker_app.command()
def add(
    name: str,
    pool: Annotated[
        list[str] | None, typer.Option(help="A pool that the worker joins. By default, `default`.")
    ] = None,
    trusted: Annotated[
        bool,
        typer.Option("--trusted", help="Let the worker receive sealed inputs, secrets and git credentials."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Enrol a worker, and print its join token once."""
    with Client() as client:
        added = client.workers.add({"name": name, "trusted": trusted} | ({"pools": pool} if pool else {}))
        if as_json:
            terminal.print_json(added)
        else:
            print(added.join, flush=True)
            terminal.note(
                "That token is shown once. On the worker's host: pinfold worker run --join-file FILE"
            )
        _warn_of_servers(client, "The token works once one does.")


@worker_app.command("list")
def list_workers(limit: Limit = MAX_WORKERS, as_json: Json = False) -> None:
    """List workers, with their capacity, version and last contact."""
    with Client() as client:
        terminal.print_list(client.workers.list, limit, as_json, **COLUMNS)


@worker_app.command()
def drain(
    name: str,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the worker holds no lease.")] = False,
    as_json: Json = False,
) -> None:
    """Give a worker no new work. Its runs finish, and its idle sandboxes move to other workers."""
    with Client() as client:
        worker = client.workers.drain(name)
        if wait and worker.used.leases:
            with terminal.progress("Draining") as say:
                while worker.used.leases:
                    say(f"Draining: {worker.used.leases} left")
                    time.sleep(POLL_SECONDS)
                    if (worker := client.workers.get(name)).state != WorkerState.DRAINING:
                        raise Problem(409, "not_draining", f"Someone has ended the drain of {name!r}.")
    _show(worker, as_json)


@worker_app.command()
def undrain(name: str, as_json: Json = False) -> None:
    """Give a drained worker work again."""
    with Client() as client:
        _show(client.workers.undrain(name), as_json)


@worker_app.command()
def remove(name: str, as_json: Json = False) -> None:
    """Revoke a worker's join token at once. Its running work is lost, so drain it first."""
    with Client() as client:
        terminal.show(client.workers.remove(name), as_json, removed=name)
        _warn_of_servers(client, "The worker gets nothing more, and is disconnected once one does.")


@fleet_app.command()
def config(
    folder: Annotated[Path, typer.Argument(help="Where to write. Each server gets a folder inside.")] = Path(
        "fleet"
    ),
    as_json: Json = False,
) -> None:
    """Write the files of each NATS server in `fleet.servers`. They hold that server's private key."""
    with Client() as client:
        servers = client.workers.server_files().servers or {}
    places = {server: folder / check_filename(server.replace(":", "-")) for server in servers}
    for server, files in servers.items():
        places[server].mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, text in files.items():
            with (places[server] / check_filename(name)).open("w") as file:
                os.fchmod(file.fileno(), 0o600)
                file.write(text)
    if as_json:
        return terminal.print_json({"items": [{"server": s, "folder": place} for s, place in places.items()]})
    terminal.print_table(("server", "folder"), places.items())
    terminal.note("Copy each folder to its server's host, and run in it: nats-server -c nats.conf")

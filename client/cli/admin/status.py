"""`pinfold status`."""

from pinfold.cli import terminal
from pinfold.cli.admin.workers import COLUMNS
from pinfold.cli.terminal import Json, table_lines
from pinfold.client import Client
from pinfold.protocols.api.host import PoolStatus, Status
from pinfold.protocols.limits import Kind


def _kinds(pool: PoolStatus) -> str:
    return ",".join(sorted([*pool.kinds, Kind.SANDBOX] if pool.sandboxes else pool.kinds))


def status_lines(host: Status) -> list[str]:
    rootless = "rootless" if host.rootless else "started by root"
    used, most, since = host.used, host.capacity, terminal.moment(host.started_at)
    workers = [[get(worker) for get in COLUMNS.values()] for worker in host.workers]
    return [
        terminal.one_line(
            f"Pinfold {host.version}, {rootless}, cgroup v{host.cgroup_version}, up since {since}"
        ),
        f"Leases {used.leases}/{most.leases}   vCPU {used.vcpu:g}/{most.vcpu:g}   "
        f"Memory {used.memory_mb}/{most.memory_mb} MB   Queued {sum(host.queued.values())}",
        "",
        *table_lines(
            ("POOL", "LEASES", "CAP", "KINDS"),
            [(p.name, p.leases, p.max_leases, _kinds(p)) for p in host.pools],
        ),
        *(
            ["", *table_lines([name.replace("_", " ").upper() for name in COLUMNS], workers)]
            if workers
            else []
        ),
    ]


def status(as_json: Json = False) -> None:
    """Show the host's capacity, and how much of it your tenant uses. An operator sees all use, and the workers."""
    with Client() as client:
        host = client.host.status()
    if as_json:
        terminal.print_json(host)
    else:
        print("\n".join(status_lines(host)))

"""What the scheduler may hand out, from the config and the workers that there are."""

from collections.abc import Iterable
from dataclasses import replace

from pinfold.daemon.config import Config
from pinfold.daemon.workers.registry import Member
from pinfold.protocols.placement import Availability
from pinfold.scheduler.policy import Host, Policy

#: A worker says how large it is. One that claims more than this, or nothing, gets no work.
MAX_VCPU, MAX_MEMORY_MB = 2**16, 2**30


def _local_pools(config: Config, policy: Policy, members: list[Member]) -> frozenset[str]:
    """Return the local worker's pools: by default, `default` and each pool that has no workers of its own."""
    staffed = {pool for member in members for pool in member.pools} - {"default"}

    def is_local(name: str) -> bool:
        said = config.pools[name].local if name in config.pools else None
        return name not in staffed if said is None else said

    names = [pool.name for pool in policy.pools] if config.scheduler.local_worker else []
    return frozenset(filter(is_local, names))


def _host(member: Member, pools: frozenset[str], overcommit: float) -> Host:
    info = member.link.info
    if info is None or not (0 < info.vcpu <= MAX_VCPU and 0 < info.memory_mb <= MAX_MEMORY_MB):
        return Host(member.name, 0, 0, pools, member.trusted, Availability.AWAY)
    return Host(
        member.name, info.vcpu * overcommit, info.memory_mb, pools, member.trusted, member.availability
    )


def fleet_policy(config: Config, workers: Iterable[Member]) -> Policy:
    settings, policy, members = config.scheduler, config.policy(0, 0), list(workers)
    local = _local_pools(config, policy, members)
    known = frozenset(pool.name for pool in policy.pools)
    hosts = tuple(
        _host(m, local if m.is_local else m.pools & known, settings.cpu_overcommit) for m in members
    )
    present = [host for host in hosts if host.pools and host.availability is not Availability.AWAY]
    # Workers that are away count too: the leases that they still hold must not crowd out the others'.
    count = max(1, sum(bool(host.pools) for host in hosts))
    given, each = settings.model_fields_set, settings.max_leases_per_worker or settings.max_leases
    return replace(
        policy,
        vcpu=sum(host.vcpu for host in present),
        memory_mb=sum(host.memory_mb for host in present),
        max_leases=settings.max_leases if "max_leases" in given else each * count,
        max_leases_per_worker=each,
        max_leases_per_runner=settings.max_leases_per_runner
        * (1 if "max_leases_per_runner" in given else count),
        host_counts_interactive=policy.host_counts_interactive or settings.max_leases_per_worker is not None,
        workers=hosts,
    )

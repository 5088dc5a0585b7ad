"""What Prometheus scrapes. Gauges are read when asked for, so a run pays only for its two counts."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pinfold.daemon.engine.engine import Engine
from pinfold.daemon.workers.registry import Registry
from pinfold.protocols.api.tenants import Tenant
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.facts import Statistics
from pinfold.store.db import Db
from pinfold.store.runs import RunRecord

#: A scrape waits this long for a worker, and then shows its last counts.
WORKER_SECONDS = 2

_SECONDS = (0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 60, 300, 600, 3600)


def _gauge(name: str, summary: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(f"pinfold_{name}", summary, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class Metrics(Collector):
    def __init__(self, engine: Engine, workers: Registry) -> None:
        self._engine = engine
        self._workers = workers
        #: Each worker's counts of sandboxes.
        self._boxes: dict[str, Statistics] = {}
        self._tenants: list[Tenant] = []
        self._registry = registry = CollectorRegistry()
        self._runs = Counter(
            "pinfold_runs", "Finished runs.", ["tenant", "kind", "ending"], registry=registry
        )
        self._waits = Histogram(
            "pinfold_queue_seconds",
            "From admission to the first lease.",
            ["kind"],
            registry=registry,
            buckets=_SECONDS,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def run_finished(self, db: Db, run: RunRecord) -> None:
        db.on_commit(partial(self._count, run))

    def _count(self, run: RunRecord) -> None:
        assert run.report is not None
        self._runs.labels(run.tenant, run.kind, "sealed" if run.seal else run.report.exit.ending).inc()
        if run.attempts:
            waited = datetime.fromisoformat(run.attempts[0].leased_at) - datetime.fromisoformat(
                run.created_at
            )
            self._waits.labels(run.kind).observe(waited.total_seconds())

    async def text(self, tenants: list[Tenant]) -> bytes:
        latest = self._boxes | await self._workers.ask_each(
            lambda worker: worker.statistics(), WORKER_SECONDS
        )
        self._boxes = {name: counts for name, counts in latest.items() if self._workers.get(name)}
        self._tenants = tenants
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, boxes = self._engine, self._boxes.values()
        load = engine.scheduler.statistics()
        for name, room in (("capacity", load.capacity), ("used", load.used)):
            amounts = {"leases": room.leases, "vcpu": room.vcpu, "memory_bytes": room.memory_mb * MB}
            yield _gauge(name, f"The scheduler's {name} amount of each resource.", "resource", amounts)
        for label, loads in (("tenant", load.tenants), ("pool", load.pools), ("runner", load.runners)):
            yield _gauge(
                f"{label}_leases", f"Leases held, by {label}.", label, {k: v.leases for k, v in loads.items()}
            )
        yield _gauge(
            "queued", "Runs that wait.", "tenant", {t.name: engine.queued(t.name) for t in self._tenants}
        )
        stored: dict[str, float] = {tenant.name: tenant.usage.stored_bytes for tenant in self._tenants}
        yield _gauge("stored_bytes", "What counts against the storage quota.", "tenant", stored)
        states: dict[str, float] = {
            "in_use": sum(each.in_use for each in boxes),
            "spare": sum(each.spares for each in boxes),
            "changing": sum(each.changing for each in boxes),
        }
        yield _gauge("sandboxes", "Sandboxes that exist.", "state", states)

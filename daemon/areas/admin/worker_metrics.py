"""What Prometheus scrapes of each worker on another host."""

from collections.abc import Iterable
from datetime import datetime

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from pinfold.protocols.api.workers import Worker, WorkerState
from pinfold.protocols.limits import MB


def worker_metrics(workers: Iterable[Worker]) -> bytes:
    registry = CollectorRegistry()

    def gauge(name: str, summary: str, *labels: str) -> Gauge:
        return Gauge(f"pinfold_worker_{name}", summary, ["worker", *labels], registry=registry)

    state = gauge("state", "1 for the state that the worker is in.", "state")
    used = gauge("used", "The worker's used amount of each resource.", "resource")
    capacity = gauge("capacity", "The worker's amount of each resource.", "resource")
    info = gauge("info", "What the worker last said of itself.", "version", "architecture")
    heard = gauge("last_contact_timestamp_seconds", "When the daemon last heard the worker.")
    for worker in workers:
        name = worker.name
        for each in WorkerState:
            state.labels(name, each).set(worker.state is each)
        used.labels(name, "leases").set(worker.used.leases)
        used.labels(name, "vcpu").set(worker.used.vcpu)
        used.labels(name, "memory_bytes").set(worker.used.memory_mb * MB)
        if contact := worker.contact:
            capacity.labels(name, "vcpu").set(contact.vcpu)
            capacity.labels(name, "memory_bytes").set(contact.memory_mb * MB)
            info.labels(name, contact.version, contact.architecture).set(1)
            heard.labels(name).set(datetime.fromisoformat(contact.at).timestamp())
    return generate_latest(registry)

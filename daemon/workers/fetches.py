"""What a worker on another host may fetch for one call in flight, and what it has fetched so far."""

from dataclasses import dataclass, field

from pinfold.protocols.worker.needs import Blob, Needs


@dataclass(slots=True)
class Fetch:
    needs: Needs
    #: The ranges that have been sent, each as its blob and its number there.
    sent: set[tuple[Blob, int]] = field(default_factory=set)

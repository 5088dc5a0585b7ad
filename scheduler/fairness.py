"""Whose turn it is: weighted fair queueing on each tenant's dominant resource, over time.

A tenant's `service` is the share of the host that it has held, times how long, over its weight. The
least served goes first. Comparing only what tenants hold now would not do: with one lease on the
host, nobody holds anything at the moment of choice.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from pinfold.scheduler.ledger import Ledger, Room
from pinfold.scheduler.policy import Share

#: Every lease costs at least this long, which is about what starting a sandbox takes.
GRANT_SECONDS = 0.01
#: The most that a tenant can owe, in seconds of the whole host: one short run of the longest timeout.
MAX_DEBT_SECONDS = 600.0
#: How much the latest short lease moves the estimate of how long the next will last.
SMOOTHING = 0.25


@dataclass(slots=True)
class Account:
    share: Share = field(default_factory=Share)
    service: float = 0.0
    last_grant: int = 0


class Fairness:
    def __init__(self, ledger: Ledger) -> None:
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self._ledger = ledger
        #: The service of the least served contender. Nobody is behind it, so idleness earns no credit.
        self._floor = 0.0
        self._grants = 0
        self._charged_until: float | None = None
        self._typical_seconds = GRANT_SECONDS

    def advance(self, now: float, waiters: Iterable[str]) -> None:
        """Charge lease holders for the time since the last call. Time in which nobody else was waiting is free."""
        since = now if self._charged_until is None else self._charged_until
        self._charged_until = max(now, since)
        # Two are enough to tell whether anyone but a given holder is waiting.
        if now > since and (waiting := list(itertools.islice(waiters, 2))):
            for tenant in self._ledger.held.tenants:
                if len(waiting) > 1 or tenant not in waiting:
                    self._charge(tenant, self._ledger.charge_to(tenant), now - since)

    def rank(self, tenant: str) -> tuple[float, int]:
        """Return a sort key, where lower goes first.

        Held leases are charged in advance, so a burst of free room is split.
        """
        account = self.accounts[tenant]
        ahead = self._cost(account, self._ledger.charge_to(tenant), self._typical_seconds)
        return max(account.service, self._floor) + ahead, account.last_grant

    def granted(self, tenant: str, room: Room, contenders: Collection[str]) -> None:
        self._floor = max(self._floor, min(self.accounts[name].service for name in contenders))
        self._grants += 1
        self.accounts[tenant].last_grant = self._grants
        self._charge(tenant, room, GRANT_SECONDS)

    def observe(self, seconds: float) -> None:
        self._typical_seconds += SMOOTHING * (seconds - self._typical_seconds)

    def _charge(self, tenant: str, room: Room, seconds: float) -> None:
        account = self.accounts[tenant]
        service = max(account.service, self._floor) + self._cost(account, room, seconds)
        account.service = min(service, self._floor + MAX_DEBT_SECONDS / account.share.weight)

    def _cost(self, account: Account, room: Room, seconds: float) -> float:
        return room.dominant_share(self._ledger.capacity) * seconds / account.share.weight

"""Token budgets.

A call reserves the most that it should cost, and starts only while spent plus reserved tokens are under
every limit. So however many calls run at once, only the last one admitted can cross a limit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from pinfold.protocols.problems import Problem

Period = Literal["day", "month"]


@dataclass(slots=True)
class Account:
    #: The refusal's words for who owns the budget, and for how to raise it.
    owner: str
    remedy: str
    limit: int | None
    spent: int = 0
    reserved: int = 0


def reserve(accounts: Sequence[Account], tokens: int) -> bool:
    """Reserve in all accounts or none. False means that calls in flight must settle first."""
    for account in accounts:
        if account.limit is not None and account.spent >= account.limit:
            # Not 429, which every SDK would retry.
            raise Problem(
                402,
                "budget_exhausted",
                f"{account.owner} has spent {account.spent} of its {account.limit} tokens. {account.remedy}",
            )
    if any(a.limit is not None and a.spent + a.reserved >= a.limit for a in accounts):
        return False
    for account in accounts:
        account.reserved += tokens
    return True


def settle(accounts: Sequence[Account], reserved: int, spent: int) -> None:
    for account in accounts:
        account.reserved -= reserved
        account.spent += spent


def period_start(period: Period, now: datetime) -> datetime:
    midnight = now.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    return midnight if period == "day" else midnight.replace(day=1)

import random
from datetime import datetime

import pytest

from pinfold.protocols.gateway.budgets import Account, period_start, reserve, settle
from pinfold.protocols.problems import Problem


@pytest.mark.parametrize("seed", range(20))
def test_parallel_calls_overrun_no_budget_by_more_than_one_call(seed):
    chance = random.Random(seed)
    tenant = Account("tenant", "", 5000)
    sessions = [Account("session", "", 2000) for _ in range(4)]
    flying, refused = [], 0
    for _ in range(2000):
        if flying and chance.random() < 0.2:
            accounts, most = flying.pop(chance.randrange(len(flying)))
            settle(accounts, most, chance.randint(0, most))
            continue
        call = [chance.choice(sessions), tenant], chance.randint(1, 300)
        try:
            flying += [call] if reserve(*call) else []
        except Problem:
            refused += 1
        assert all(one.spent + one.reserved < one.limit + 300 for one in (tenant, *sessions))
    assert refused
    assert tenant.spent == sum(session.spent for session in sessions) >= tenant.limit
    assert tenant.reserved == 0


def test_a_call_that_one_account_holds_up_reserves_in_neither():
    roomy, tight = Account("a", "", None), Account("b", "", 10, reserved=10)
    assert not reserve([roomy, tight], 5)
    assert roomy.reserved == 0


def test_periods_start_at_midnight_in_utc():
    now = datetime.fromisoformat("2027-03-01T01:00+02:00")
    assert period_start("day", now).isoformat() == "2027-02-28T00:00:00+00:00"
    assert period_start("month", now).isoformat() == "2027-02-01T00:00:00+00:00"

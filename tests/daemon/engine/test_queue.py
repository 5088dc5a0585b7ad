"""The scheduler's promises, on a real daemon."""

import pytest

from tests.support.guests import request, running


def most_at_once(runs):
    changes = sorted(
        (time, step)
        for run in runs
        for a in run.attempts
        for time, step in ((a.leased_at, 1), (a.released_at, -1))
    )
    held = most = 0
    for _, step in changes:
        most = max(most, held := held + step)
    return most


@pytest.mark.parametrize(
    ("setting", "code"), [("max_leases", "host_leases"), ("max_leases_per_runner", "runner_leases")]
)
def test_leases_never_pass_their_cap(start_daemon, setting, code):
    client = start_daemon(f"[scheduler]\n{setting} = 2").client()
    holders = [running(client) for _ in range(2)]
    ids = [run.id for run in client.runs.submit_batch([request("sleep 0.05")] * 6).runs]
    assert client.runs.get(ids[0]).waiting_for.code == code
    assert {lease.run for lease in client.host.leases().items} == {run.id for run in holders}
    runs = [client.runs.cancel(run.id) for run in holders] + [client.runs.get(i, wait=60) for i in ids]
    assert most_at_once(runs) == 2


def test_a_run_waits_for_the_hosts_cpu(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    assert daemon.reload(f"[scheduler]\ncpu_overcommit = {0.3 / client.host.status().capacity.vcpu}")
    holder, waiting = running(client), client.runs.submit(request("true"))
    assert waiting.waiting_for.code == "cpu"
    client.runs.cancel(holder.id)
    assert client.runs.get(waiting.id, wait=60).state == "finished"


def test_a_second_tenant_takes_the_next_free_lease_past_a_thousand_queued_runs(start_daemon):
    daemon = start_daemon("[scheduler]\nmax_leases = 1")
    greedy, modest = daemon.tenant(), daemon.tenant()
    holder = running(greedy)
    greedy.runs.submit_batch([request("sleep 600")] * 1000)
    run = modest.runs.submit(request("true"))
    greedy.runs.cancel(holder.id)
    assert modest.runs.get(run.id, wait=60).state == "finished"


def test_a_higher_priority_goes_first_and_a_queued_run_can_be_cancelled(daemon):
    client = daemon.tenant(max_leases=1)
    holder = running(client)
    low, dropped, high = (client.runs.submit(request("true", priority=priority)) for priority in (0, 9, 5))
    dropped = client.runs.cancel(dropped.id)
    assert (dropped.outcome.ending, dropped.attempts) == ("cancelled", [])
    client.runs.cancel(holder.id)
    low, high = (client.runs.get(run.id, wait=60).attempts[0] for run in (low, high))
    assert high.released_at <= low.leased_at

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from pinfold import Problem
from tests.support.daemon import eventually
from tests.support.guests import request, running, shell


def code(call, *arguments):
    try:
        call(*arguments)
    except Problem as problem:
        return problem.code
    return None


def name_of(client):
    return client.tokens.identity().tenant.name


def test_a_read_token_cannot_write_and_no_tenants_token_can_operate(daemon, client):
    reader = daemon.client(
        daemon.client().tokens.create({"tenant": name_of(client), "scopes": ["read"]}).token
    )
    run, _ = shell(client, "true")
    assert reader.runs.get(run.id) == run
    assert code(reader.runs.submit, request("true")) == code(client.tenants.list) == "forbidden"


def test_a_token_stops_working_when_it_expires(daemon):
    token = daemon.client().tokens.create({"expires_in_seconds": 0.05}).token
    time.sleep(0.05)
    assert code(daemon.client(token).runs.list) == "expired_token"


def test_a_revoked_token_is_refused_and_its_streams_end(daemon, client):
    made = daemon.client().tokens.create({"tenant": name_of(client)})
    doomed, run = (
        daemon.client(made.token),
        running(client, "sleep 0.3; while :; do echo more; sleep 0.05; done"),
    )
    events = doomed.runs.events(run.id)
    next(events)
    daemon.client().tokens.revoke(made.id)
    assert code(list, events) == code(doomed.runs.list) == "revoked_token"


def test_a_disabled_tenant_is_refused_and_keeps_its_data(daemon, client):
    name, (run, _) = name_of(client), shell(client, "true")
    daemon.client().tenants.change(name, {"disabled": True})
    assert code(client.runs.list) == "tenant_disabled"
    daemon.client().tenants.change(name, {"disabled": False})
    assert client.runs.list().items == [run]


def test_usage_adds_up_runs_cpu_and_memory(client):
    used = [shell(client, "sleep 0.05")[0].outcome.usage for _ in range(2)]
    usage = client.tokens.identity().tenant.usage
    assert usage.runs == 2
    assert usage.cpu_seconds == pytest.approx(sum(u.cpu_ms for u in used) / 1000)
    assert usage.memory_mb_seconds == pytest.approx(sum(u.wall_ms for u in used) / 1000 * 1024)
    days = client.tenants.usage().items
    assert (len(days), sum(day.runs for day in days)) == (30, 2)
    assert sum(day.cpu_seconds for day in days) == pytest.approx(usage.cpu_seconds)
    assert code(client.tenants.usage, "default") == "not_found"


def over_quota(call, *arguments):
    with pytest.raises(Problem) as refused:
        call(*arguments)
    assert refused.value.status == 429
    assert refused.value.retry_after >= 1
    return refused.value.code


def test_a_full_queue_is_429_and_a_queued_run_says_what_it_waits_for(daemon):
    client = daemon.tenant(max_leases=1, max_queued=1)
    holder, waiting = running(client), client.runs.submit(request("true"))
    assert (waiting.state, waiting.waiting_for.code) == ("queued", "tenant_leases")
    assert over_quota(client.runs.submit, request("true")) == "queue_full"
    client.runs.cancel(holder.id)
    assert client.runs.get(waiting.id, wait=60).outcome.exit_code == 0


@pytest.mark.parametrize("method", ["submit", "submit_batch"])
def test_requests_that_overlap_cannot_pass_the_queues_limit(daemon, method):
    client = daemon.tenant(max_leases=1, max_queued=2)
    holder, body = running(client), request("true", stdin={"text": "a" * 70_000})
    with ThreadPoolExecutor(12) as pool:
        bodies = [body if method == "submit" else [body]] * 12
        codes = list(pool.map(partial(code, getattr(client.runs, method)), bodies))
    assert Counter(codes) == {None: 2, "queue_full": 10}
    assert code(client.runs.submit_batch, [body] * 3) == "invalid_request"  # No retry could succeed.
    client.runs.cancel(holder.id)


def test_stored_bytes_are_limited(daemon):
    client = daemon.tenant(max_stored_mb=1, max_leases=1)
    client.blobs.upload(b"a" * 700_000)
    assert over_quota(client.blobs.upload, b"b" * 700_000) == "storage_quota"
    assert over_quota(client.runs.submit, request("true", stdin={"text": "c" * 700_000})) == "storage_quota"
    wordy = request("true", env={"A": "a" * 100_000})
    assert over_quota(client.runs.submit_batch, [wordy] * 4) == "storage_quota"
    assert client.runs.list().items == []
    # The refused run had taken the tenant's only lease, ahead of its commit.
    assert client.runs.submit(request("true"), wait=15).state == "finished"


def test_a_token_is_revoked_by_its_text_even_while_it_is_refused(daemon):
    client = daemon.tenant("leaky")
    daemon.client().tenants.change("leaky", {"disabled": True})
    assert daemon.cli("token", "revoke", client.link.token + "\r").returncode == 0
    assert code(client.runs.list) == "revoked_token"


def test_one_tenants_request_rate_limits_nobody_else(daemon, client):
    hasty = daemon.tenant(requests_per_second=0.01)
    hasty.runs.list()
    assert over_quota(hasty.runs.list) == "rate_limited"
    assert code(client.runs.list) is None


@pytest.mark.slow
def test_operator_actions_are_audited_and_no_secret_is_stored_or_logged(start_daemon):
    daemon = start_daemon('[server]\nlog_level = "debug"')
    operator = daemon.client()
    first = operator.idempotent("k").tenants.create({"name": "team", "weight": 3})
    assert operator.idempotent("k").tenants.create({"name": "team", "weight": 3}).token is None
    assert code(operator.tenants.create, {"name": "team"}) == "already_exists"
    operator.tenants.change("team", {"max_leases": 2})
    shell(daemon.client(first.token), "true", env={"KEY": "guest-secret"})
    entries = operator.host.audit().items
    assert [entry.action for entry in entries] == ["change_tenant", "create_tenant", "create_token"]
    assert (entries[0].actor, entries[0].detail) == (operator.tokens.identity().token.id, {"max_leases": 2})
    assert (operator.tenants.get("team").weight, operator.tenants.get("team").max_leases) == (3, 2)
    eventually(lambda: "run finished" in daemon.log())
    stored = b"".join(path.read_bytes() for path in (daemon.state_dir / "data").glob("pinfold.db*"))
    for secret in (first.token, daemon.token):
        assert secret.encode() not in stored
        assert secret not in daemon.log()
    assert "guest-secret" not in daemon.log()
    assert (daemon.state_dir / "admin.token").stat().st_mode & 0o777 == 0o600

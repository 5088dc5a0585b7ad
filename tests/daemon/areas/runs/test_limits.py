"""Exact sizes and long timeouts."""

import json

import pytest

from pinfold import CommandLimits, CommandRequest, Limits, Problem
from tests.support.guests import output, request, running, shell

SMALL = {"vcpu": 1, "memory_mb": 64, "disk_mb": 8, "exact": True}
HOLD = "exec python3 -S -c 'b = b\"x\" * ({} << 20)'"


def refusal(client, body):
    with pytest.raises(Problem) as refused:
        client.runs.submit(body)
    assert refused.value.status == 422
    return refused.value.errors[0].field, refused.value.detail


def test_an_exact_size_is_what_the_guest_gets_and_the_tenant_is_charged(client):
    run = running(client, limits=SMALL)
    assert (run.shape, dict(run.resources)) == (
        "exact",
        {"vcpu": 1, "memory_mb": 64, "disk_mb": 8, "pids": 512},
    )
    assert [(lease.vcpu, lease.memory_mb) for lease in client.host.leases().items] == [(1, 64)]
    client.runs.cancel(run.id)
    scripts = (
        HOLD.format(32),
        HOLD.format(96),
        "head -c 4M /dev/zero > a",
        "head -c 20M /dev/zero > a; sleep 60",
    )
    endings = [shell(client, script, limits=SMALL)[0].outcome.ending for script in scripts]
    assert endings == ["exited", "out_of_memory", "exited", "out_of_disk"]


def test_the_least_memory_and_disk_still_run_a_program(client):
    assert output(shell(client, "echo ran", limits=SMALL | {"memory_mb": 8, "disk_mb": 1})) == "ran"


def test_a_check_has_neither_an_exact_size_nor_a_long_timeout(client):
    for field, value in (("exact", True), ("timeout_seconds", 601)):
        assert (
            refusal(client, {"kind": "check", "script": "", "limits": {field: value}})[0] == f"limits.{field}"
        )
    assert client.runs.list().items == []


def test_a_command_takes_either_model_of_limits(client):
    for limits, shape in ((Limits(vcpu=0.5), "standard-1"), (CommandLimits(vcpu=0.5, exact=True), "exact")):
        assert client.runs.submit(CommandRequest(command=["true"], limits=limits), wait=60).shape == shape


def test_a_command_may_have_an_hour(client):
    assert shell(client, "true", limits={"timeout_seconds": 3600})[0].timeout_seconds == 3600
    field, detail = refusal(client, request("true", limits={"timeout_seconds": 3601}))
    assert field == "limits.timeout_seconds"
    assert "at most 3600" in detail


def test_run_asks_for_an_exact_size(daemon):
    done = daemon.cli("run", "builtin:python", "--exact", "--memory-mb", "48", "--json", "true")
    assert json.loads(done.stdout)["resources"]["memory_mb"] == 48


@pytest.mark.slow
def test_long_commands_stay_long_lived_across_a_restart_and_the_operator_can_forbid_both(start_daemon):
    daemon = start_daemon("[scheduler]\nmax_leases = 2")
    client, limits = daemon.client(), SMALL | {"vcpu": 0.1, "timeout_seconds": 601}
    running(client, limits=limits)
    second = client.runs.submit(request("true", limits=limits))
    assert second.waiting_for.code == "long_lived_share"
    daemon.kill()
    client = daemon.start().client()
    assert output(shell(client, "echo short")) == "short"
    assert client.runs.get(second.id).waiting_for.code == "long_lived_share"

    daemon.reload("[scheduler]\nexact_limits = false\nmax_command_seconds = 600")
    assert refusal(client, request("true", limits=SMALL))[0] == "limits.exact"
    assert refusal(client, request("true", limits={"timeout_seconds": 601}))[0] == "limits.timeout_seconds"
    assert client.runs.get(second.id, wait=60).outcome.exit_code == 0

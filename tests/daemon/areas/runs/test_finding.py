"""Labels, filters, and cancelling by label."""

import json
from datetime import datetime, timedelta, timezone

import pytest

from pinfold import Problem
from pinfold.daemon.areas.runs.routes import CANCEL_BATCH
from tests.support.guests import request, running, shell

ODD = "a=b & c+d 'é' %s"


def ids(client, **filters):
    return [run.id for run in client.runs.list(**filters).items]


def test_runs_show_their_command_and_are_found_by_label_ending_and_time(daemon, client):
    first, _ = shell(client, "true", labels={"team": ODD, "round": "1"})
    second, _ = shell(client, "kill $$", labels={"team": ODD, "round": ""})
    check = client.runs.submit({"kind": "check", "script": "", "labels": {"round": "1"}}, wait=60)
    assert (first.command, first.labels) == (["sh", "-c", "true"], {"team": ODD, "round": "1"})
    assert client.runs.list().items == [check, second, first]
    assert ids(client, labels={"team": ODD}) == [second.id, first.id]
    assert ids(client, labels={"round": "1"}) == [check.id, first.id]
    assert ids(client, labels={"team": ODD, "round": ""}) == ids(client, ending="signaled") == [second.id]
    assert ids(daemon.tenant(), labels={"team": ODD}) == []

    moment = datetime.fromisoformat(second.created_at).astimezone(timezone(timedelta(hours=2)))
    assert (ids(client, since=moment), ids(client, until=moment)) == ([check.id, second.id], [first.id])
    unescaped = daemon.http(client.link.token).get(f"/v1/runs?until={moment.isoformat()}").json()
    assert [run["id"] for run in unescaped["items"]] == [first.id]
    assert len(ids(client, since="0001-01-01", until="9999-12-31")) == 3


@pytest.mark.parametrize(
    "labels",
    [
        {"": "a"},
        {"a=b": ""},
        {"k" * 64: ""},
        {"a": "v" * 256},
        {"a": "\n"},
        {"a": 1},
        dict.fromkeys("abcdefghijklmnopq", ""),
    ],
)
def test_bad_labels_are_refused(client, labels):
    with pytest.raises(Problem) as refusal:
        client.runs.submit(request("true", labels=labels))
    assert refusal.value.errors[0].field.startswith("labels")


@pytest.mark.parametrize(
    "query",
    [
        "label=team",
        "label==a",
        "ending=late",
        "since=today",
        "until=0001-01-01T00:00:00%2B01:00",
        "cursor=run_1",
    ],
)
def test_a_bad_filter_is_refused_by_name(daemon, query):
    reply = daemon.http().get(f"/v1/runs?{query}")
    assert reply.status_code == 422
    assert reply.json()["errors"][0]["field"].startswith(query.partition("=")[0])


def test_cancelling_by_label_ends_those_runs_and_starts_none_of_them(daemon, client):
    own, labels = daemon.tenant(max_leases=1), {"team": "a", "round": "1"}
    finished, _ = shell(own, "true", labels=labels)
    first, strangers = running(own, labels=labels), running(client, labels=labels)
    queued = own.runs.submit_batch([request("true", labels=labels)] * (CANCEL_BATCH + 1)).runs
    other = own.runs.submit(request("true", labels={"team": "a"}))
    with pytest.raises(Problem, match="labels"):
        own.runs.cancel_labelled({})

    assert own.runs.cancel_labelled(labels).count == len(queued) + 1
    cancelled = own.runs.list(ending="cancelled", limit=1000).items
    assert [run.id for run in cancelled] == [run.id for run in reversed([first, *queued])]
    assert [run.id for run in cancelled if run.attempts] == [first.id]
    assert own.runs.get(finished.id) == finished
    assert own.runs.get(other.id, wait=60).outcome.exit_code == 0
    assert client.runs.get(strangers.id).state == "running"
    assert own.runs.cancel_labelled(labels).count == 0


@pytest.mark.slow
def test_the_command_line_labels_lists_and_cancels(daemon, client):
    def pinfold(*arguments):
        return daemon.cli(*arguments, token=client.link.token)

    assert pinfold("run", "builtin:python", "-l", "team=a=b", "--", "echo", "\x1b[2J x").returncode == 0
    sleeper = running(client, labels={"team": "c"})
    _, row = pinfold(
        "runs", "list", "--label", "team=a=b", "--ending", "exited", "--since", "1h"
    ).stdout.splitlines()
    assert "echo '\\x1b[2J x'  team=a=b" in row
    assert pinfold("runs", "list", "--search", "ECHO", "--result", "passed").stdout.splitlines()[1:] == [row]
    assert json.loads(pinfold("runs", "cancel", "--label", "team=c", "--json").stdout) == {"count": 1}
    assert "sh -c 'echo started; sleep 600'" in pinfold("runs", "show", sleeper.id).stdout
    for bad in ((), (sleeper.id, "--label", "team=c"), ("--label", "team")):
        done = pinfold("runs", "cancel", *bad)
        assert (done.returncode, "KEY=VALUE" in done.stderr) == (2, True)

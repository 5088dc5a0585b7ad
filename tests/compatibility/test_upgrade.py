"""Today's daemon on a state directory that the release wrote, and was killed on. It needs 9 GB of memory."""

import shutil
import sqlite3
from contextlib import closing
from itertools import product

import pytest

from tests.compatibility import released_state
from tests.compatibility.released_client import read_everything
from tests.support import npm, release
from tests.support.agents import Talk, of_type, said
from tests.support.daemon import Daemon, eventually
from tests.support.guests import output, processes, shell

pytestmark = pytest.mark.slow

DRIVERS = (
    *("command", "check", "session", "harness exercise"),
    *("gate-probe", "gate-install", "gate-check", "build-fetch", "build-bake"),
)
WORKFLOWS = ("verification", "conformance", "harness conformance", "gate", "build")
#: Their replies count work or tell the time. An upgrade packs the built-in images anew.
CHANGING = ("/metrics", "/v1/status", "/v1/identity", "/v1/tenants", "/v1/images/builtin:")
EACH_STAGE = pytest.mark.parametrize("stage", ["leased", "queued"])


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    with npm.serving(npm.Registry()) as registry, Daemon(env=release.environment(), fresh=True) as daemon:
        with released_state.written_by(daemon, registry) as state:
            state.database = tmp_path_factory.mktemp("released") / "pinfold.db"
            for file in daemon.state_dir.glob("data/pinfold.db*"):
                shutil.copy(file, state.database.parent)
            daemon.env = {}
            daemon.write("pinfold.toml", released_state.config(registry))
            state.daemon = daemon.start()
            state.left_starting = processes(str(state.runtime.lock))
        yield state


def attempts(client, job):
    """The endings of each step's attempts."""
    return {run.step: [each.ending for each in run.attempts] for run in client.runs.list(job=job).items}


def test_the_release_left_every_driver_in_every_state_and_every_workflow_unfinished(state):
    with closing(sqlite3.connect(state.database)) as db:
        runs = set(db.execute("SELECT driver, state FROM runs"))
        jobs = set(db.execute("SELECT workflow, finished_at IS NULL FROM jobs"))
    assert runs == set(product(DRIVERS, ("queued", "running", "finished")))
    assert jobs == set(product(WORKFLOWS, (True, False)))


def as_released(now, before):
    """Without the fields that replies have gained."""
    if isinstance(now, dict) and isinstance(before, dict):
        return {key: as_released(value, before[key]) for key, value in now.items() if key in before}
    if isinstance(now, list) and isinstance(before, list) and len(now) == len(before):
        return list(map(as_released, now, before))
    return now


def test_all_that_was_finished_reads_as_it_did(state):
    now = read_everything(state.daemon, state.client)
    for path, before in state.replies.items():
        if path.startswith(CHANGING):
            continue
        if isinstance(before, dict) and "items" in before:
            kept = [item for item in before["items"] if item.get("source") != "builtin"]
            for item in kept:
                assert item in (as_released(each, item) for each in now[path]["items"]), path
        else:
            assert as_released(now[path], before) == before, path


def test_the_releases_runs_are_listed_by_time_found_by_ending_and_show_their_command(state):
    runs = state.client.runs.list(state="finished", limit=1000).items
    assert {"run", "ses", "cfx"} <= {run.id[:3] for run in runs}
    assert [run.created_at for run in runs] == sorted((run.created_at for run in runs), reverse=True)
    exited = {run.id for run in runs if run.outcome and run.outcome.ending == "exited"}
    found = {run.id for run in state.client.runs.list(ending="exited", limit=1000).items}
    assert exited == found & {run.id for run in runs} != set()
    assert state.client.runs.get(state.printing).command[0] == "sh"


def test_no_sandbox_of_the_release_is_left(state):
    assert state.left_starting == []


@EACH_STAGE
def test_a_command_finishes_with_its_files_input_and_environment(state, stage):
    run = state.client.runs.get(getattr(state, stage).command, wait=120)
    assert [each.ending for each in run.attempts] == (["lost", "exited"] if stage == "leased" else ["exited"])
    assert state.client.runs.log(run.id) == f"{stage} in env\n".encode()


def test_a_command_that_asked_for_no_retry_is_lost_and_keeps_its_log(state):
    assert state.client.runs.get(state.printing, wait=120).outcome.ending == "lost"
    assert state.client.runs.log(state.printing) == b"started\n"


@EACH_STAGE
def test_a_check_gets_its_verdict_and_evidence(state, stage):
    run = state.client.runs.get(getattr(state, stage).check, wait=120)
    assert run.verdict.result == "verified"
    assert b"".join(state.client.runs.evidence(run.id, "note.txt")) == b"seen"


def test_leased_sessions_are_lost_and_an_open_turn_is_ended(state):
    log = state.talk.log()
    assert said(log) == "thinking"
    assert [turn["outcome"] for turn in of_type(log, "turn.ended")] == ["lost"]
    for session in (state.talk.id, state.leased.session):
        assert state.client.sessions.get(session, wait=120).end.reason == "lost"


def test_a_queued_session_starts_on_its_workspace(state):
    talk = Talk(state.client, session=state.client.sessions.get(state.queued.session))
    assert talk.value("open('stage').read()") == "queued"


@EACH_STAGE
def test_a_harness_conformance_passes_and_verifies_its_profile(state, stage):
    assert state.client.profiles.conformance(getattr(state, stage).harness, wait=120).state == "passed"
    assert state.client.profiles.get(stage).verified


@EACH_STAGE
def test_gates_pass_from_whichever_step_they_were_at(state, stage):
    gates = [state.client.gates.get(gate, wait=120) for gate in getattr(state, stage).gates]
    assert [gate.error or gate.outcome.result for gate in gates] == ["pass"] * 3
    assert gates[0].outcome.node_version == f"v-{stage}"


@EACH_STAGE
def test_builds_succeed_and_repeat_no_finished_step(state, stage):
    builds = [state.client.builds.get(build, wait=120) for build in getattr(state, stage).builds]
    assert [build.failure or build.state for build in builds] == ["succeeded"] * 2
    resumed = ["lost", "exited"] if stage == "leased" else ["exited"]
    assert attempts(state.client, builds[0].id) == {"fetch": resumed, "build": ["exited"]}
    assert attempts(state.client, builds[1].id) == {"fetch": ["exited"], "build": resumed}


@EACH_STAGE
def test_a_contract_passes_its_conformance(state, stage):
    contract = state.client.contracts.get(getattr(state, stage).contract, wait=120)
    assert [each.state for each in contract.implementations] == ["conformance_passed"] * 2


@EACH_STAGE
def test_a_verification_gets_its_score_and_its_labels_stay_sealed(state, stage):
    verification = state.client.verifications.get(getattr(state, stage).verification, wait=120)
    assert (verification.result, verification.score) == ("verified", 0.5)
    assert [each.sealed for each in verification.stages] == [False, True]


def test_an_image_that_was_imported_still_runs(state):
    done = shell(state.client, "node", image=state.finished.image, limits=released_state.LIMITS)
    assert output(done) == "v-finished"


def test_an_agent_that_was_published_still_opens_sessions(state):
    assert Talk(state.client, state.finished.agent).value("1 + 1") == 2


def test_a_participants_token_still_works(state):
    assert (
        state.daemon.client(state.finished.participant).contracts.brief("finished").id
        == state.finished.contract
    )


def test_an_idempotency_key_still_gives_its_first_reply(state):
    assert state.submit.command("finished") == state.finished.command


def test_a_webhook_hears_of_work_that_finishes_after_the_upgrade(state):
    def subjects():
        return {each.subject for each in state.client.webhooks.deliveries(state.webhook, limit=1000).items}

    eventually(lambda: {state.queued.command, state.queued.verification} <= subjects())

"""Runs in steps, and files in and out, over HTTP. tests/isolation/worker/test_steps.py has the isolation."""

import gzip
import os
import secrets
import signal

import pytest

from pinfold import Problem
from pinfold.daemon.state import StateDir
from tests.support.daemon import eventually
from tests.support.guests import processes
from tests.support.images import entry, tar

LIMITS = {"vcpu": 1, "memory_mb": 256, "disk_mb": 600, "timeout_seconds": 60, "exact": True}


def step(script, **fields):
    return {"command": ["sh", "-c", script], **fields}


def body(*steps, **fields):
    return {"kind": "command", "limits": LIMITS, **({"steps": steps} if steps else {}), **fields}


def finish(client, *steps, **fields):
    return client.runs.submit(body(*steps, **fields), wait=60)


def outputs(client, run):
    return {file.path: b"".join(client.runs.evidence(run.id, file.path)) for file in run.evidence}


def test_system_v_objects_end_with_their_step_so_the_next_has_all_its_memory(client):
    leave = """import ctypes
libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
ctypes.memset(libc.shmat(libc.shmget(7, 40 << 20, 0o1600), None, 0), 1, 40 << 20)
assert min(libc.shmget(8, 1, 0o1000), libc.msgget(7, 0o1000), libc.semget(7, 1, 0o1000)) >= 0"""
    run = finish(
        client,
        {"command": ["python3", "-c", leave]},
        {"command": ["python3", "-c", "b'x' * (40 << 20)"]},
        step("cat /proc/sysvipc/* | grep -vc key", expect={"text": "0"}),
        limits=LIMITS | {"memory_mb": 64},
    )
    assert ([s.passed for s in run.steps[:2]], run.steps[2].matched) == ([True, True], True)


def test_each_step_has_a_result_and_an_event_and_the_run_one_outcome(client):
    run = finish(
        client,
        step("cat; echo noise >&2", name="echo", stdin={"text": "1 2\n"}, expect={"text": "1  2 \r\n"}),
        step("echo $A$B $PWD $HOME", env={"B": "b"}, cwd="src", expect={"text": "no"}),
        step("while :; do :; done", cpu_seconds=0.05, required=True),
        step("true"),
        env={"A": "a", "B": "hidden"},
        files=[{"path": "./src//a.c", "text": ""}],
    )
    assert [(s.name, s.ending, s.exit_code, s.matched, s.stdout.text, s.stderr.text) for s in run.steps] == [
        ("echo", "exited", 0, True, "1 2\n", "noise\n"),
        (None, "exited", 0, False, "ab /workspace/src /workspace\n", ""),
        (None, "cpu_limit", None, None, "", ""),
        (None, "skipped", None, None, "", ""),
    ]
    assert (run.outcome.ending, run.outcome.exit_code, len(run.attempts)) == ("exited", 1, 1)
    *events, last = list(client.runs.events(run.id))[2:]
    assert [(e.type, e.data["index"], e.data["ending"]) for e in events] == [
        ("step", index, result.ending) for index, result in enumerate(run.steps)
    ]
    assert last.type == "finished"


def test_every_byte_of_a_stream_can_be_had(client):
    long = "".join(f"{n}\n" for n in range(1, 100_001)).encode()
    judge = {"command": ["sh", "judge"], "files": [{"path": "judge", "text": "seq 100000 >&2"}]}
    accents = {"command": ["python3", "-c", "print('a' + 'é' * 99999)"]}
    run = finish(client, step(r"seq 100000; printf 'a\377' >&2"), accents, step("true", interactor=judge))
    first = run.steps[0]
    assert (first.stdout.truncated, first.stdout.size_bytes) == (True, len(long))
    assert long.startswith(first.stdout.text.encode())
    assert (first.stderr.text, first.stderr.truncated) == ("a\ufffd", False)
    assert set(run.steps[1].stdout.text) == {"a", "é"}
    assert (client.runs.stdout(run.id, 0), client.runs.stderr(run.id, 0)) == (long, b"a\xff")
    assert client.runs.stdout(run.id, 1).decode() == "a" + "é" * 99999 + "\n"
    assert client.runs.stderr(run.id, 2, interactor=True) == long
    for index, interactor in ((3, False), (-1, False), (0, True)):
        with pytest.raises(Problem, match="There is no"):
            client.runs.stdout(run.id, index, interactor=interactor)


def _beginning(path):
    with path.open("rb") as file:
        return file.read(4096)


@pytest.mark.parametrize("kept_bytes", [0, 100])
def test_an_archive_that_lacks_a_stream_is_blamed_on_the_worker(daemon, client, kept_bytes):
    word = secrets.token_hex(8)
    run = finish(client, step(f"echo {word}; seq 100000"))
    # Only a worker that lies sends such an archive, so a true one is spoilt.
    blobs = StateDir(daemon.state_dir, None).blobs.rglob("*")
    [archive] = (path for path in blobs if path.is_file() and word.encode() in _beginning(path))
    content = archive.read_bytes()
    archive.write_bytes(content[:kept_bytes].ljust(len(content), b"\0"))
    with pytest.raises(Problem, match="worker did not send this stream"):
        client.runs.stdout(run.id, 0)


@pytest.mark.slow
def test_a_thousand_steps_share_a_sandbox(client):
    cases = [{"command": ["cat"], "stdin": {"text": f"{n}"}, "expect": {"text": f"{n}"}} for n in range(1000)]
    run = finish(client, *cases)
    assert (run.outcome.exit_code, [s.stdout.text for s in run.steps]) == (0, list(map(str, range(1000))))


@pytest.mark.slow
def test_steps_go_on_through_a_restart_and_each_is_reported_once(start_daemon):
    daemon = start_daemon()
    client = daemon.client()
    run = client.runs.submit(body(step("seq 50000"), step("exec sleep 60170"), step("echo after")))
    next(event for event in client.runs.events(run.id) if event.type == "step")
    with pytest.raises(Problem, match="Wait for that"):
        client.runs.stdout(run.id, 0)
    daemon.kill()
    os.kill(*eventually(lambda: processes("60170")), signal.SIGTERM)
    client = daemon.start().client()
    run = client.runs.get(run.id, wait=60)
    assert ([s.ending for s in run.steps], len(run.attempts)) == (["exited", "signaled", "exited"], 1)
    assert client.runs.stdout(run.id, 0).endswith(b"\n50000\n")
    assert [e.data["index"] for e in client.runs.events(run.id) if e.type == "step"] == [0, 1, 2]


def test_a_cancelled_run_keeps_the_results_so_far(client):
    run = client.runs.submit(body(step("echo done"), step("sleep 999"), step("true")))
    next(event for event in client.runs.events(run.id) if event.type == "step")
    run = client.runs.cancel(run.id)
    assert (run.outcome.ending, run.steps[0].stdout.text, run.steps[2].ending) == (
        "cancelled",
        "done\n",
        "skipped",
    )


def test_a_workspace_goes_in_under_the_files_and_an_output_serves_a_later_run(client):
    archive = gzip.compress(tar(entry("src/a", b"#!/bin/sh\n"), entry("src/b", b"replaced")))
    built = finish(
        client,
        command=["sh", "-c", "mkdir -p bin/deep; cat src/a src/b > bin/deep/tool; seq 50000 > é.txt"],
        workspace={"blob": client.blobs.upload(archive).blob},
        files=[{"path": "src/b", "text": "echo built"}],
        outputs=["bin", "*.txt", "bin/deep/tool"],
    )
    kept = outputs(client, built)
    assert (list(kept), kept["é.txt"][-6:], built.missing_outputs) == (
        ["bin/deep/tool", "é.txt"],
        b"50000\n",
        [],
    )
    tool = {"path": "tool", "blob": built.evidence[0].content_hash}
    assert finish(client, {"command": ["./tool"]}, files=[tool]).steps[0].stdout.text == "built\n"


def test_an_output_that_cannot_be_kept_says_why_and_costs_no_other(client):
    script = r"""ln -s /etc/passwd link; ln -s /etc folder; mkfifo pipe; echo > "$(printf 'bad\377')"
        python3 -c "open('large', 'w').truncate(300 << 20)"; echo kept > good; chmod 0 good; exit 3"""
    wanted = ["none", "link", "folder/passwd", "pipe", "bad*", "large", "good"]
    run = finish(client, step(script), outputs=wanted)
    assert [(each.path, each.code) for each in run.missing_outputs] == [
        ("none", "not_found"),
        ("link", "not_a_file"),
        ("folder/passwd", "not_found"),
        ("pipe", "not_a_file"),
        ("bad\ufffd", "bad_name"),
        ("large", "too_large"),
    ]
    assert (outputs(client, run), run.steps[0].exit_code) == ({"good": b"kept\n"}, 3)


@pytest.mark.slow
def test_outputs_past_a_thousand_are_reported(client):
    run = finish(client, step("for n in $(seq 1005); do : > f$n; done; : > first"), outputs=["first", "f*"])
    assert (len(run.evidence), run.evidence[0].path) == (1000, "first")
    assert [(each.path, each.code) for each in run.missing_outputs] == [("f*", "too_many")]


def test_a_plain_runs_peak_leaves_out_the_files_that_it_wrote(client):
    script = "with open('file', 'wb') as f:\n for _ in range(100): f.write(bytes(1 << 20))"
    assert finish(client, command=["python3", "-c", script]).outcome.usage.peak_memory_bytes < 20 << 20


JUDGE = {"command": ["true"]}


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("steps[0].command", {"steps": [{"name": "none"}]}),
        ("steps[0].command", {"steps": [{"command": ["x" * 70_000]}], "env": {"A": "x" * 70_000}}),
        ("steps", {"steps": []}),
        ("steps", {"steps": [step("")] * 1001}),
        ("command", {"command": ["true"]}),
        ("stdin", {"stdin": {"text": ""}}),
        ("steps[1].memory_mb", {"steps": [step(""), step("", memory_mb=257)]}),
        ("steps[0].timeout_seconds", {"steps": [step("", timeout_seconds=61)]}),
        ("steps[0].cpu_seconds", {"steps": [step("", cpu_seconds=61)]}),
        ("steps[0].cpu_seconds", {"steps": [step("", cpu_seconds=0)]}),
        ("steps[0].output_mb", {"steps": [step("", output_mb=257)]}),
        ("steps[0].cwd", {"steps": [step("", cwd="a/../..")]}),
        ("steps[0].memory_mb", {"steps": [step("", memory_mb=250, interactor=JUDGE)]}),
        ("steps[0].expect", {"steps": [step("", expect={"text": ""}, interactor=JUDGE)]}),
        ("steps[0].stdin.blob", {"steps": [step("", stdin={"blob": "sha256:" + "0" * 64})]}),
        (
            "steps[0].interactor.files[0].path",
            {"steps": [step("", interactor=JUDGE | {"files": [{"path": "../a", "text": ""}]})]},
        ),
        ("files[0].path", {"files": [{"path": "a/../../b", "text": ""}]}),
        ("files[0].path", {"files": [{"path": "/etc/passwd", "text": ""}]}),
        ("files[0]", {"files": [{"path": "a", "filename": "a", "text": ""}]}),
        ("files", {"files": [{"path": "a/b", "text": ""}, {"filename": "a", "text": ""}]}),
        ("outputs[0]", {"outputs": ["../*"]}),
        ("workspace", {"workspace": {"text": "not a tar"}}),
    ],
)
def test_a_bad_request_is_refused_by_field_and_nothing_is_stored(client, field, fields):
    with pytest.raises(Problem) as refused:
        client.runs.submit(body(step("true")) | fields)
    assert (refused.value.status, [error.field for error in refused.value.errors]) == (422, [field])
    assert client.runs.list().items == []

"""Checks on real containers, over HTTP."""

import base64
import gzip
import hashlib
import json
import textwrap

import pytest

from pinfold.protocols.problems import Problem
from tests.support.daemon import eventually

PRELUDE = """\
import json, os, pathlib, sys, time
manifest = json.load(open("/input/manifest.json"))
def say(result="verified", **rest):
    json.dump({"result": result, **rest}, open("/output/result.json", "w"))
def leave(name, content=""):
    path = pathlib.Path("/output/evidence", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
"""
SAT, SCHEMA = "tfp-builtin/sat-assignment-check:1", "tfp-builtin/json-schema-check:1"


def request(script, **fields):
    return {"kind": "check", "script": PRELUDE + textwrap.dedent(script), **fields}


def check(client, script, **fields):
    return client.runs.submit(request(script, **fields), wait=120)


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def test_the_manifest_describes_inputs_that_lie_under_their_own_names(client):
    labels, large = gzip.compress(b"[1]"), b"x" * 200_000
    script = """
        import hashlib
        for file in manifest["artifacts"] + manifest["reference"]:
            assert file["content_hash"][7:] == hashlib.sha256(open(file["path"], "rb").read()).hexdigest()
        say(findings=[manifest, sorted(os.listdir("/input"))])
    """
    run = check(
        client,
        script,
        artifacts=[
            {"role": "answer", "filename": "my répönse.json", "blob": client.blobs.upload(large).blob}
        ],
        reference=[{"key": "labels", "filename": "l.json.gz", "base64": base64.b64encode(labels).decode()}],
        limits={"memory_mb": 512},
    )
    manifest, listing = run.verdict.findings
    unique = run.id.removeprefix("run_")
    assert listing == ["artifacts", "manifest.json", "reference"]
    assert manifest == {
        "version": "tfp.verification-manifest/v0.1",
        "run_id": f"vrn_{unique}",
        "verifier_contract_id": f"vct_{unique}",
        "stage_key": "check",
        "problem_revision_id": f"prv_{unique}",
        "submission": {"id": f"sub_{unique}", "summary_md": None, "summary_included": False},
        "artifacts": [
            {
                "role": "answer",
                "artifact_id": None,
                "path": "/input/artifacts/answer/my répönse.json",
                "filename": "my répönse.json",
                "content_hash": digest(large),
                "size_bytes": len(large),
                "media_type": "application/json",
            }
        ],
        "reference": [
            {
                "key": "labels",
                "path": "/input/reference/labels/l.json.gz",
                "filename": "l.json.gz",
                "content_hash": digest(labels),
                "size_bytes": len(labels),
                "media_type": "application/gzip",
            }
        ],
        "prior_stage_results": [],
        "result_kind": "pass_fail",
        "limits": {
            "vcpu": 0.25,
            "memory_mb": 512,
            "disk_mb": 2048,
            "timeout_seconds": 120,
            "network": "none",
        },
    }
    assert (run.shape, run.resources.memory_mb) == ("basic", 1024)


def test_a_checker_can_write_only_to_output_and_tmp(client):
    script = """
        def writable(path):
            try:
                open(path, "a").close()
            except OSError:
                return False
            return True
        paths = ["/input/manifest.json", "/input/new", manifest["artifacts"][0]["path"], __file__, "/new"]
        say(findings=[path for path in [*paths, "/tmp/new", "/output/new"] if writable(path)])
    """
    run = check(client, script, artifacts=[{"role": "a", "filename": "a", "text": ""}])
    assert run.verdict.findings == ["/tmp/new", "/output/new"]


@pytest.mark.parametrize(
    ("script", "kind", "result", "reason"),
    [
        ("say('refuted', reason='no')", "pass_fail", "refuted", "no"),
        ("say('inconclusive', reason='x' * 4000)", "pass_fail", "inconclusive", "xxx"),
        ("say(reason='long', findings=['x' * 1000] * 1000)", "pass_fail", "verified", "long"),
        ("pass", "pass_fail", "error", "without writing"),
        ("open('/output/result.json', 'w').write('{')", "pass_fail", "error", "not valid JSON"),
        ("say('error')", "pass_fail", "error", "needs a result"),
        ("say(summary_text='')", "pass_fail", "error", "summary_text"),
        ("say(reason='x' * 4001)", "pass_fail", "error", "4000"),
        ("say(findings=[0] * 1001)", "pass_fail", "error", "1000"),
        ("say(score=1)", "pass_fail", "error", "pass_fail"),
        ("say('refuted', score=1)", "score", "error", "only a verified"),
        ("say(score=float('nan'))", "score", "error", "finite"),
        ("say(); sys.exit(137)", "pass_fail", "error", "status 137"),
        ("say(); os.kill(os.getpid(), 9)", "pass_fail", "error", "signal 9"),
        ("os.symlink('/etc/passwd', '/output/result.json')", "pass_fail", "error", "not a regular file"),
        ("os.mkfifo('/output/result.json')", "pass_fail", "error", "not a regular file"),
        ("os.mkdir('/output/result.json')", "pass_fail", "error", "not a regular file"),
        ("say(); os.truncate('/output/result.json', 1 << 30)", "pass_fail", "error", "larger than"),
        ("say(); os.symlink('/etc', '/output/evidence')", "pass_fail", "error", "not a folder"),
        (
            "say(); leave('a'); os.symlink('/etc/passwd', '/output/evidence/b')",
            "pass_fail",
            "error",
            "regular",
        ),
        ("say(); leave('a'); os.mkfifo('/output/evidence/b')", "pass_fail", "error", "regular"),
        (
            "say(); leave('a'); os.truncate('/output/evidence/a', 1 << 30)",
            "pass_fail",
            "error",
            "larger than",
        ),
        ("say(); [leave(str(n)) for n in range(1001)]", "pass_fail", "error", "more than 1000"),
        ("say(); leave('\\udcff')", "pass_fail", "error", "not UTF-8"),
        ("say(); leave('a\\nb/c')", "pass_fail", "error", "control characters"),
    ],
)
def test_what_a_checker_leaves_decides_the_verdict(client, script, kind, result, reason):
    run = check(client, script, result_kind=kind)
    assert (run.verdict.result, run.verdict.score, run.evidence) == (result, None, [])
    assert reason in run.verdict.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "limits", "ending"),
    [
        ("time.sleep(60)", {"timeout_seconds": 1.5}, "timeout"),
        ("b'x' * (2 << 30)", {"vcpu": 0.25}, "out_of_memory"),
    ],
)
def test_a_checker_that_hits_a_limit_is_inconclusive_and_keeps_its_log_and_evidence(
    client, script, limits, ending
):
    run = check(client, f"say(); leave('so far'); print('begun'); {script}", limits=limits)
    assert (run.outcome.ending, run.verdict.result) == (ending, "inconclusive")
    assert (client.runs.log(run.id), run.evidence[0].path) == (b"begun\n", "so far")


def test_a_score_and_evidence_are_kept_and_hashed(client):
    run = check(
        client,
        "say(score=0.5); leave('é/b c.txt', 'x' * 100000); os.chmod('/output/evidence', 0)",
        result_kind="score",
    )
    (evidence,) = run.evidence
    content = b"".join(client.runs.evidence(run.id, "é/b c.txt"))
    assert (run.verdict.score, content) == (0.5, b"x" * 100_000)
    assert (evidence.content_hash, evidence.size_bytes) == (digest(content), 100_000)


@pytest.mark.parametrize(
    ("summary", "result", "reason"),
    [
        ('{"n": 1}', "verified", "fine"),
        ("{}", "error", "'n' is a required"),
        ("{", "error", "JSON"),
        (None, "error", "did not write"),
    ],
)
def test_the_evidence_summary_is_held_to_its_schema(client, summary, result, reason):
    script = "say(reason='fine')" + (f"; leave('summary.json', {summary!r})" if summary else "")
    verdict = check(client, script, evidence_schema={"required": ["n"]}).verdict
    assert verdict.result == result
    assert reason in verdict.reason


@pytest.mark.parametrize(
    ("fields", "field", "hint"),
    [
        ({"implementation": "docker.io/me/checker:v3"}, "implementation", "imagetools inspect"),
        ({"implementation": "tfp-builtin/none:1"}, "implementation", SAT),
        ({"implementation": SAT}, "implementation", "'assignment'"),
        ({"script": "", "evidence_schema": {"type": 1}}, "evidence_schema", "type"),
        (
            {"script": "", "evidence_schema": {"$ref": "https://schemas.invalid/a"}},
            "evidence_schema",
            "schemas.invalid",
        ),
        (
            {"script": "", "artifacts": [{"role": "../a", "filename": "a", "text": ""}]},
            "artifacts[0].role",
            "path",
        ),
        (
            {"script": "", "reference": [{"key": "a", "filename": "a", "blob": digest(b"?")}]},
            "reference[0].blob",
            "upload",
        ),
        ({"script": "", "limits": {"memory_mb": 12289}}, "limits.memory_mb", "12288"),
    ],
)
def test_a_bad_check_is_refused_by_field_and_nothing_is_stored(client, fields, field, hint):
    with pytest.raises(Problem) as refusal:
        client.runs.submit({"kind": "check", **fields})
    assert (refusal.value.status, refusal.value.errors[0].field) == (422, field)
    assert hint in refusal.value.detail
    assert client.runs.list().items == []


@pytest.mark.parametrize(
    ("name", "role", "answer", "key", "reference", "result"),
    [
        (SAT, "assignment", "v 1 -2 0", "formula", "p cnf 2 2\r\n1 0\r\n-2 0\r\n", "verified"),
        (SAT, "assignment", "[1, 2]", "formula", "p cnf 2 2\n1 0\n-2 0\n", "refuted"),
        (SCHEMA, "document", "1", "document_schema", json.dumps({"type": "integer"}), "verified"),
        (SCHEMA, "document", '"1\\n"', "document_schema", json.dumps({"pattern": r"^\p{N}$"}), "refuted"),
        (SCHEMA, "document", "{", "document_schema", "{}", "inconclusive"),
    ],
)
def test_the_builtins_run_in_a_sandbox(client, name, role, answer, key, reference, result):
    body = {
        "kind": "check",
        "implementation": name,
        "artifacts": [{"role": role, "filename": "a", "text": answer}],
        "reference": [{"key": key, "filename": "r", "text": reference}],
    }
    run = client.runs.submit(body, wait=120)
    assert run.verdict.result == result, client.runs.log(run.id)


def test_a_cancelled_check_has_no_verdict(client):
    run = client.runs.submit(request("say(); print('begun'); time.sleep(60)"))
    eventually(lambda: client.runs.log(run.id))
    run = client.runs.cancel(run.id)
    assert (run.outcome.ending, run.verdict) == ("cancelled", None)


@pytest.mark.slow
def test_a_lost_check_is_tried_three_times_and_is_then_an_error(start_daemon):
    daemon = start_daemon()
    run = daemon.client().runs.submit(request("say(); print('begun'); time.sleep(600)"))
    for attempts in (1, 2, 3):
        runs = daemon.client().runs
        eventually(lambda: len(runs.get(run.id).attempts) == attempts and runs.log(run.id))  # noqa: B023
        daemon.kill_worker()
    run = daemon.client().runs.get(run.id, wait=60)
    assert [attempt.ending for attempt in run.attempts] == ["lost"] * 3
    assert run.verdict.result == "error"

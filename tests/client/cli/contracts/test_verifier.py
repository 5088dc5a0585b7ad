"""`pinfold verifier` and `pinfold receipt`, as an author and a participant use them."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest

from pinfold.protocols.signatures import Signer
from pinfold.protocols.tfp import receipts

EXAMPLES = Path(__file__).parents[4] / "examples" / "checkers"
NO_DAEMON = {"PINFOLD_URL": "unix:/nonexistent/socket"}


@pytest.fixture
def cli(daemon, client, tmp_path):
    return partial(daemon.cli, token=client.link.token, cwd=tmp_path)


@pytest.mark.slow
def test_the_starter_passes_its_own_test_and_a_broken_checker_shows_its_log(cli, tmp_path):
    assert cli("verifier", "init", "mine").returncode == 0
    assert cli("verifier", "init", "mine").returncode == 2
    assert cli("verifier", "test", "mine").returncode == 0
    (tmp_path / "mine/checker.py").write_text("print('\\x1b[2J'); 1 / 0")
    done = cli("verifier", "test", "mine")
    assert done.returncode == 1
    assert done.stdout.splitlines()[1].split()[:5] == ["WRONG", "check", "right", "verified", "error"]
    assert "ZeroDivisionError" in done.stderr
    assert "\x1b" not in done.stderr
    assert cli("verifier", "upload", "mine").returncode == cli("verifier", "status", "mine").returncode == 1


def test_lint_gives_every_finding_at_once_and_needs_no_daemon(cli, tmp_path):
    package = shutil.copytree(EXAMPLES / "sorting", tmp_path / "package")
    (package / "fixtures/sorted.txt").unlink()
    done = cli("verifier", "lint", package, "--json", env=NO_DAEMON)
    fields = {finding["field"] for finding in json.loads(done.stdout)["findings"]}
    assert (done.returncode, fields) == (
        1,
        {"stages[0].implementation", "conformance_fixtures[0].artifacts.answer"},
    )


@pytest.mark.slow
def test_a_sealed_fixture_explains_itself_only_when_asked(cli, tmp_path):
    package = shutil.copytree(EXAMPLES / "labels", tmp_path / "package")
    (package / "reference/labels.json").write_text('{"a.png": "newt"}')
    hidden, shown = cli("verifier", "test", package), cli("verifier", "test", package, "--reveal")
    assert "--reveal" in hidden.stderr
    assert "newt" not in hidden.stderr + hidden.stdout
    assert "expected newt" in shown.stderr


@pytest.mark.slow
def test_a_participant_submits_and_checks_the_receipt_offline(cli, tmp_path):
    assert cli("verifier", "upload", EXAMPLES / "sat").returncode == 0
    participant = partial(cli, token=cli("verifier", "invite", "sat", "solver").stdout.strip())
    right, wrong = tmp_path / "a=b.txt", EXAMPLES / "sat/fixtures/wrong.json"
    right.write_bytes((EXAMPLES / "sat/fixtures/right.txt").read_bytes() + b"c padding\n" * 500_000)
    assert (
        participant("verifier", "submit", "sat", "--artifact", f"assignment={wrong}", "--wait").returncode
        == 1
    )
    done = participant("verifier", "submit", "sat", "--artifact", f"assignment={right}", "--wait", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["result"], verdict["stages"][0]["stage_key"]) == (
        0,
        "verified",
        "satisfies",
    )
    assert cli("verifier", "scores", "sat").stdout.splitlines()[1].split()[1:3] == ["solver", "verified"]

    receipt = participant("receipt", "get", verdict["id"]).stdout
    (tmp_path / "key").write_text(participant("receipt", "key").stdout)
    (tmp_path / "real").write_text(receipt, encoding="utf-16")
    (tmp_path / "forged").write_text(receipt.replace('"verified"', '"refuted"'))
    verify = partial(cli, "receipt", "verify", env=NO_DAEMON)
    assert verify("real", "--key", "key", "--file", right).returncode == 0
    assert verify("real", "--key", "/dev/stdin", input=(tmp_path / "key").read_text()).returncode == 0
    assert verify("real", "--key", "key", "--file", wrong).returncode == 1
    assert verify("forged", "--key", "key").returncode == 1
    assert verify("real", "--key", "A" * 43 + "=").returncode == 1
    assert verify("real").returncode == verify("key", "--key", "key").returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("command", [("receipt", "verify"), ("harness", "check")], ids=" ".join)
def test_what_is_no_key_is_blamed_on_the_option_and_not_on_the_signed_file(cli, tmp_path, command):
    signer = Signer(bytes(32))
    (tmp_path / "signed").write_text(signer.sign(receipts.TYPE, {}).model_dump_json())
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_text(signer.public_key[:40])
    for key, cause in (("empty", "holds no"), ("cut", "holds no"), ("missing", "neither")):
        done = cli(*command, "signed", "--key", key, env=NO_DAEMON)
        assert (done.returncode, done.stdout) == (2, "")
        assert "--key" in done.stderr
        assert cause in done.stderr

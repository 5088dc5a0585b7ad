"""`pinfold gate`, on the example project."""

import hashlib
import json
from functools import partial

import pytest

from pinfold.cli.gates.gate import chosen_image
from pinfold.protocols.gate.transcript import LAUNCHPAD_IMAGE
from tests.support.images import pack
from tests.support.repositories import Repository, round_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Repository.example(tmp_path_factory.mktemp("gate") / "tally")


@pytest.fixture
def gate(daemon, client, tmp_path):
    return partial(daemon.cli, "gate", token=client.link.token, cwd=tmp_path)


@pytest.fixture
def run(gate, example):
    def run(branch, *flags, **options):
        example.git("switch", "--quiet", branch)
        return gate(
            "run",
            "--repo",
            example.folder,
            "--base",
            "base",
            "--project",
            "tally",
            "--round",
            "2",
            *flags,
            **options,
        )

    return run


def test_the_reference_passes_with_the_platforms_stdout_and_the_same_bytes_twice(run, example, tmp_path):
    done = run("reference", "--work", "unneeded")
    transcript = (tmp_path / "gate-transcript.json").read_bytes()
    assert (done.returncode, done.stdout) == (
        0,
        f'{{"ok":true,"data":{{"result":"pass","transcriptHash":"{hashlib.sha256(transcript).hexdigest()}",'
        '"file":"gate-transcript.json","checks":["round 1: the sum: passed","round 2: live sums: passed"]}}\n',
    )
    assert "Node v" in done.stderr
    assert "hash will differ" in done.stderr
    run("reference", "--out", "again.json")
    assert (tmp_path / "again.json").read_bytes() == transcript

    document, digest = json.loads(transcript), hashlib.sha256()
    for path in example.git("ls-files", ".launchpad/checks").splitlines():
        digest.update(b"%s\0%s\0" % (path.encode(), (example.folder / path).read_bytes()))
    ids = example.git("rev-parse", "base", "HEAD", "HEAD^{tree}").split()
    assert [document[key] for key in ("base", "commit", "bundleHash", "harnessDigest")] == [
        *ids,
        digest.hexdigest(),
    ]
    assert document["runner"]["image"].startswith("builtin:node@sha256:")


@pytest.mark.parametrize(
    ("branch", "statuses", "said"),
    [
        ("base", ["failed", "failed"], "Cannot find module"),
        ("silent", ["failed", "passed"], 'got ""'),
        ("forger", ["failed", "passed"], "EACCES"),
        ("hanger", ["failed", "passed"], "took more than 5 s"),
        ("editor", ["passed", "passed"], "changes .launchpad/checks"),
    ],
)
def test_a_broken_entry_fails(run, tmp_path, branch, statuses, said):
    done = run(branch, "--verbose")
    document = json.loads((tmp_path / "gate-transcript.json").read_bytes())
    assert (done.returncode, document["result"], document["harnessTouched"]) == (
        1,
        "fail",
        branch == "editor",
    )
    assert [check["status"] for check in document["checks"]] == statuses
    assert said in done.stderr


def assert_could_not_run(done, tmp_path, cause):
    error = json.loads(done.stderr.splitlines()[-1])
    assert (done.returncode, done.stdout, error["ok"]) == (2, "", False)
    assert cause in error["error"]
    assert not (tmp_path / "gate-transcript.json").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--base", "nowhere"], "not a commit"),
        (["--base", "silent"], "does not build on"),
        (["--repo", "."], "not a git repository"),
        (["--project", ""], "required"),
        (["--round", "two"], "whole number"),
        (["--runner", "local"], "outside a sandbox"),
        (["--out", "no/folder.json"], "folder that exists"),
        (["--image", "node:22"], "digest"),
        (["--image", "builtin:python"], "no working node"),
    ],
)
def test_what_keeps_the_gate_from_running_is_exit_2(run, tmp_path, flags, cause):
    assert_could_not_run(run("reference", *flags), tmp_path, cause)


def test_no_checks_no_daemon_and_a_sandbox_that_cannot_start_are_exit_2(run, client, tmp_path):
    (empty := Repository(tmp_path / "empty")).commit({})
    assert_could_not_run(
        run("reference", "--repo", empty.folder, "--base", "HEAD"), tmp_path, "has no checks"
    )
    assert_could_not_run(
        run("reference", env={"PINFOLD_URL": "unix:/nonexistent/socket"}), tmp_path, "did not answer"
    )
    image = client.images.upload(pack({"/a": ""}, base=None).archive()).image
    assert_could_not_run(run("reference", "--container", "podman", "--image", image), tmp_path, "/bin/sh")


def test_container_selects_launchpads_image():
    assert [chosen_image(None, "podman"), chosen_image("mine", "podman"), chosen_image(None, None)] == [
        LAUNCHPAD_IMAGE,
        "mine",
        None,
    ]


def test_prove_accepts_checks_that_tell_the_entries_apart(gate, tmp_path):
    repository = Repository(tmp_path / "sound")
    base = repository.commit(round_of("report({ right: fs.existsSync('right') });"))
    wrong, right = repository.commit({"wrong": ""}), repository.commit({"right": ""})
    done = gate("prove", "--repo", "sound", "--base", base, "--reference", right, "--broken", wrong, base)
    lines = [line.split() for line in done.stdout.splitlines()]
    assert (done.returncode, len(lines[0])) == (0, 4)
    assert ["right", "failed", "passed", "failed", "failed"] in lines
    assert ["result", "fail", "pass", "fail", "fail"] in lines


def test_prove_points_out_a_test_that_the_base_passes_and_an_entry_that_survives(gate, tmp_path):
    repository = Repository(tmp_path / "weak")
    base = repository.commit(round_of("report({ idle: true, exists: fs.existsSync('answer') });"))
    reference, broken = repository.commit({"answer": "right"}), repository.commit({"answer": "wrong"})
    done = gate(
        "prove", "--repo", "weak", "--base", base, "--reference", reference, "--broken", broken, "--json"
    )
    idle, survivor = json.loads(done.stdout)["flaws"]
    assert done.returncode == 1
    assert "'idle' of round 1 passes on the base" in idle
    assert f"{broken!r} survives" in survivor


def test_the_kit_stops_at_a_differing_file_and_leaves_the_platforms_workflow_alone(gate, tmp_path):
    (theirs := tmp_path / ".github/workflows/launchpad-gate.yml").parent.mkdir(parents=True)
    theirs.write_text("theirs")
    library = tmp_path / ".launchpad/checks/round-3/lib"

    def kit(*flags):
        done = gate("kit", "--round", "3", *flags)
        rows = [line.split() for line in done.stdout.splitlines()]
        assert all(
            hashlib.sha256((tmp_path / path).read_bytes()).hexdigest() == digest for digest, _, path in rows
        )
        return done.returncode, [state for _, state, _ in rows]

    assert kit() == (0, ["wrote"] * 5)
    (library / "xml.mjs").write_text("mine")
    assert kit("--workflow") == (1, [])
    assert ((library / "xml.mjs").read_text(), list(theirs.parent.iterdir())) == ("mine", [theirs])
    assert kit("--workflow", "--force") == (0, ["same"] * 4 + ["wrote"] * 2)
    (ours := theirs.with_name("pinfold-gate.yml")).unlink()
    ours.symlink_to(theirs)
    assert (kit("--workflow", "--force"), theirs.read_text()) == ((2, []), "theirs")
    (tmp_path / ".git").mkdir()
    assert kit("--repo", ".github") == (2, [])

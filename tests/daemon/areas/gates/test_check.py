"""A round's sandbox, seen from inside, and what the gate makes of how a check ends."""

import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from pinfold.protocols.problems import Problem
from pinfold.repository import Entry
from tests.support.daemon import Daemon, eventually
from tests.support.repositories import round_of

PASSING = "report({ works: true });"
TRUE = {"kind": "command", "image": "builtin:node", "command": ["true"]}


def assert_passes(client, gate):
    assert gate.error is None
    logs = [(check.reason, check.run and client.runs.log(check.run)) for check in gate.outcome.checks]
    assert gate.outcome.result == "pass", logs


def test_the_check_is_root_and_whatever_it_starts_is_powerless(client, repository):
    entry = """
        const fs = require("fs");
        const refused = (act) => { try { act(); return false; } catch { return true; } };
        const checks = ".launchpad/checks", root = Number(process.argv[2]);
        console.log(JSON.stringify({
          "no capability": /CapEff:\\s0+\\n/.test(fs.readFileSync("/proc/self/status", "utf8")),
          "no root group": !process.getgroups().includes(0),
          "read the report": refused(() => fs.readFileSync("/out/report.json")),
          "write the report": refused(() => fs.writeFileSync("/out/report.json", "")),
          "signal the check": refused(() => process.kill(root, "SIGTERM")),
          "read the check's memory": refused(() => fs.readFileSync(`/proc/${root}/environ`)),
          "become root": refused(() => process.setuid(0)),
          "edit the checks": refused(() => fs.writeFileSync(`${checks}/round-1/run.cjs`, "")),
          "move the checks": refused(() => fs.renameSync(checks, ".launchpad/old")),
          "move their parent": refused(() => fs.renameSync(".launchpad", "old")),
          "edit the preload": refused(() => fs.writeFileSync("/gate/preload.cjs", "")),
          "write its own": ["entry.cjs", ".launchpad/notes", "/tmp/a"].map((p) => fs.appendFileSync(p, " ")),
          "keep its notes": fs.readFileSync(".launchpad/notes", "utf8") === "mine ",
        }));
    """
    check = """
        report({ begun: false });
        const { promisify } = require("util"), ids = "id -u; id -g", env = process.env;
        (async () => report({
          ...JSON.parse(cp.execFileSync("node", ["entry.cjs", process.pid])),
          root: process.getuid() === 0 && process.umask() === 0,
          "four capabilities": /CapEff:\\s0+e2\\n/.test(fs.readFileSync("/proc/self/status", "utf8")),
          execSync: cp.execSync(ids) == "1000\\n1000\\n",
          spawnSync: cp.spawnSync("sh", ["-c", ids], { uid: 0, env: {} }).stdout == "1000\\n1000\\n",
          exec: (await promisify(cp.exec)(ids)).stdout === "1000\\n1000\\n",
          git: fs.mkdirSync("/tmp/r") || cp.execSync("git -C /tmp/r init -q && git -C /tmp/r status"),
          "only loopback": Object.keys(require("os").networkInterfaces()).join() === "lo",
          variables: [env.LAUNCHPAD_ROUND, env.LAUNCHPAD_SANDBOXED, env.CI, env.HOME].join() === "1,1,1,/tmp",
          "committed only": !fs.existsSync("dirty"),
        }))();
    """
    base = repository.commit(round_of(check))
    repository.commit({"entry.cjs": entry, ".launchpad/notes": "mine"})
    (repository.folder / "dirty").touch()
    gate = repository.submit(client, base, round=2)
    assert_passes(client, gate)
    assert gate.outcome.checks[0].tests == 22


def test_what_a_check_leaves_running_ends_with_it(client, repository):
    script = "cp.spawn('setsid', ['sleep', '86399.5'], { stdio: 'inherit' }).unref();" + PASSING
    assert_passes(client, repository.submit(client, repository.commit(round_of(script))))
    assert subprocess.run(["pgrep", "-fx", "sleep 86399.5"], capture_output=True).stdout == b""


@pytest.mark.slow
def test_each_earlier_round_runs_in_order_and_is_judged_by_the_pass_rule(client, repository):
    files = {
        **round_of("report({ a: true }); setInterval(() => {}, 1000);", 1, timeoutSeconds=3),
        **round_of(PASSING + "process.exit(1);", 2),
        **round_of(PASSING + "fs.appendFileSync(process.env.LAUNCHPAD_GATE_OUT, '\\n,');", 3),
        **round_of(PASSING, 4, tests=["works", "missing"]),
        **round_of(PASSING + "fs.truncateSync(process.env.LAUNCHPAD_GATE_OUT, 9 << 20);", 5),
        **round_of("fs.symlinkSync('/etc/passwd', process.env.LAUNCHPAD_GATE_OUT);", 6),
        ".launchpad/checks/round-7/check.json": "{",
        **round_of(PASSING, 8, timeoutSeconds=0),
        **round_of(
            PASSING,
            9,
            run="node .launchpad/checks/round-9/run.cjs; exec dd if=/dev/zero of=big bs=1M seek=1552",
        ),
        **round_of("report({ [process.env.LAUNCHPAD_ROUND]: true });", 10, tests=["10"], name="ten"),
        **round_of(PASSING, 11),
    }
    gate = repository.submit(client, repository.commit(files), round=10)
    checks = json.loads(client.gates.transcript(gate.id))["checks"]
    assert [(check["name"], check["status"], len(check["tests"])) for check in checks] == [
        ("round-1", "timeout", 1),
        ("round-2", "failed", 1),
        ("round-3", "failed", 0),
        ("round-4", "failed", 1),
        ("round-5", "failed", 0),
        ("round-6", "failed", 0),
        ("round-7", "error", 0),
        ("round-8", "timeout", 0),
        ("round-9", "failed", 1),
        ("ten", "passed", 1),
    ]
    assert "not valid JSON at line 2" in gate.outcome.checks[2].reason
    assert "disk" in gate.outcome.checks[8].reason
    assert [event.type for event in client.gates.events(gate.id)] == ["check"] * 10 + ["finished"]


def test_a_gate_holds_only_so_many_tests(client, repository):
    script = 'fs.writeFileSync(process.env.LAUNCHPAD_GATE_OUT, `{"tests": [${Array(60000).fill(0)}]}`);'
    gate = repository.submit(client, repository.commit(round_of(script, 1) | round_of(script, 2)), round=2)
    assert (gate.outcome, gate.error.code) == (None, "too_large")


class OnSmallScratch(Daemon):
    """Its scratch folder is a filesystem of 32 MB, in a mount namespace of its own."""

    def command(self):
        (scratch := self.state_dir / "scratch").mkdir(exist_ok=True)
        options = f"size=32m,mode=711,uid={self.account.uid},gid={self.account.gid}"
        mount = f'mount -t tmpfs -o {options} none {scratch} && exec "$@"'
        return ["unshare", "--mount", "--propagation=private", "sh", "-c", mount, "-", *super().command()]


@pytest.mark.slow
def test_a_host_that_runs_out_of_disk_is_no_finding_about_the_entry(repository):
    def writing(command):
        return repository.commit(round_of(PASSING, run=command))

    with OnSmallScratch("[sandbox]\nmin_free_mb = 24") as daemon:
        client = daemon.start().client()
        for ending, commit in (
            ("lost", lambda: writing("while head -c 1M /dev/zero >>big; do sleep 0.05; done; sleep 60")),
            ("lost", lambda: writing("head -c 40M /dev/zero >big")),
            ("failed_to_start", lambda: repository.commit({"big": "0" * 40_000_000})),
        ):
            gate = repository.submit(client, commit())
            assert (gate.outcome, gate.error.code) == (None, "sandbox_failed")
            run = client.runs.list(job=gate.id).items[0]
            assert (run.step, run.attempts[0].ending) == ("round 1", ending)
            eventually(lambda: client.runs.submit(TRUE, wait=60).outcome.exit_code == 0)


def test_the_transcript_is_sorted_and_written_as_node_would(client, repository):
    names = json.dumps(["é", "z", "\uffff", "😀", "\ud83d", "\u2028", "Z", '"\\\x7f\x01', "日本"])
    base = repository.commit(
        round_of(f"report(Object.fromEntries({names}.map((n) => [n, true])));", name="ünï \udc00")
    )
    transcript = client.gates.transcript(repository.submit(client, base).id)
    rewrite = f"""
        const document = JSON.parse(require("fs").readFileSync(0));
        document.checks[0].tests = {names}.sort().map((name) => ({{ status: "passed", name }}));
        const keys = new Set();
        JSON.stringify(document, (key, value) => keys.add(key) && value);
        process.stdout.write(JSON.stringify(document, [...keys].sort()));
    """
    assert subprocess.check_output(["node", "-e", rewrite], input=transcript) == transcript


@pytest.mark.parametrize("link", [".launchpad", ".launchpad/checks", "node_modules"])
def test_a_link_in_the_entry_redirects_no_mount_and_no_write(client, repository, link):
    base = repository.commit(round_of(PASSING))
    shutil.rmtree(repository.folder / link, ignore_errors=True)
    repository.commit({link: Path("/out")})
    outcome = repository.submit(client, base).outcome
    assert (outcome.checks[0].status, outcome.result) == (
        "passed",
        "pass" if link == "node_modules" else "fail",
    )


def tar(*members):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w") as archive:
        for name, target in members:
            member = tarfile.TarInfo(name)
            if target:
                member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return out.getvalue()


@pytest.fixture
def outside():
    """A folder that the daemon could write to."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o777)
        yield Path(name)


def test_a_tar_that_git_would_not_make_writes_nothing_outside(client, repository, outside):
    request = Entry(repository.folder, repository.commit(round_of(PASSING))).request(
        client.blobs.upload, "p", 1
    )

    def submit(field, content):
        return client.gates.submit(
            request.model_copy(update={field: client.blobs.upload(content).blob}), wait=120
        )

    for field, content in (
        ("entry_tar", tar(("../a", None))),
        ("entry_tar", b"?" * 600),
        ("base_tar", tar()),
    ):
        with pytest.raises(Problem) as refusal:
            submit(field, content)
        assert (refusal.value.status, refusal.value.errors[0].field) == (422, field)
    assert client.gates.list().items == []
    (check,) = submit("entry_tar", tar(("a", str(outside)), ("a/b", None))).outcome.checks
    assert (check.status, list(outside.iterdir())) == ("error", [])


def test_a_cancelled_gate_has_no_transcript(client, repository):
    gate = repository.submit(client, repository.commit(round_of("setInterval(() => {}, 1000);")), wait=0)
    assert client.gates.cancel(gate.id).error.code == "cancelled"
    with pytest.raises(Problem, match="could not run"):
        client.gates.transcript(gate.id)


@pytest.mark.slow
def test_checks_run_side_by_side_and_go_on_after_a_crash(start_daemon, repository):
    daemon = start_daemon("[scheduler]\ncpu_overcommit = 4")
    client, script = daemon.client(), "setTimeout(() => report({ works: true }), 2000);"
    base = repository.commit(round_of(script, 1) | round_of(script, 2))
    gate = repository.submit(client, base, round=2, wait=0)
    eventually(lambda: len(client.runs.list(job=gate.id, state="running").items) == 2)
    daemon.kill()
    client = daemon.start().client()
    assert_passes(client, gate := client.gates.get(gate.id, wait=120))
    assert [attempt.ending for attempt in client.runs.get(gate.outcome.checks[0].run).attempts] == ["exited"]

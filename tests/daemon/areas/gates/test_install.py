"""Dependencies, from a registry on loopback."""

import json
from pathlib import Path

import pytest

from tests.support import npm
from tests.support.daemon import Daemon
from tests.support.repositories import round_of

pytestmark = pytest.mark.slow

VITEST = Path(__file__).with_name("vitest")


@pytest.fixture(scope="module")
def setting(tmp_path_factory):
    registry = npm.Registry()
    certificate = registry.serve_tls(tmp_path_factory.mktemp("tls"))
    with npm.serving(registry), Daemon() as daemon:
        authority = daemon.write("ca.pem", certificate.read_bytes())
        daemon.write("pinfold.toml", f'[gate]\nregistry = "{registry.url}"\nca_file = "{authority}"')
        yield registry, daemon.start()


@pytest.fixture
def registry(setting):
    setting[0].requests.clear()
    return setting[0]


@pytest.fixture
def daemon(setting):
    return setting[1]


def depending(**records):
    manifest = {"name": "entry", "dependencies": dict.fromkeys(records, "1.0.0")}
    packages = {"": manifest} | {f"node_modules/{name}": record for name, record in records.items()}
    return {"package.json": manifest, "package-lock.json": {"lockfileVersion": 3, "packages": packages}}


def elsewhere(name, record):
    return record | {"resolved": f"https://mirror.invalid/some/path/{name}/-/{name}-1.0.0.tgz"}


def installs(client, gate):
    return sum(run.step.startswith("install") for run in client.runs.list(job=gate.id).items)


def test_the_entry_and_the_base_get_their_own_packages_once_for_each_tenant(
    daemon, client, registry, repository
):
    scripts = {"postinstall": "touch ran"}
    tool = registry.publish("tool", {"cli.js": "#!/bin/sh\necho base"}, bin={"tool": "cli.js"})
    library = registry.publish("library", {"index.js": "module.exports = 7"}, scripts=scripts)
    check = """
        const refused = (act) => { try { act(); return false; } catch { return true; } };
        report({
          tool: cp.execSync("tool") == "base\\n",
          library: cp.execFileSync("node", ["-p", "require('library')"]) == "7\\n",
          "no script ran": !fs.existsSync("node_modules/library/ran"),
          "read-only": ["node_modules/a", "/tools/node_modules/a"].every((p) => refused(() => fs.writeFileSync(p, ""))),
        });
    """
    base = repository.commit(
        round_of(check) | depending(tool=elsewhere("tool", tool | {"bin": {"tool": "cli.js"}}))
    )
    files = depending(library=elsewhere("library", library | {"hasInstallScript": True}))
    repository.commit(files | {".npmrc": "ignore-scripts=false\ndry-run=true", "node_modules": Path("/out")})
    first = repository.submit(client, base)
    assert first.outcome.result == "pass", first
    assert sorted(registry.requests) == ["library/-/library-1.0.0.tgz", "tool/-/tool-1.0.0.tgz"]

    repository.commit({"another": "entry"})
    second = repository.submit(client, base)
    assert (second.outcome.result, installs(client, second), len(registry.requests)) == ("pass", 0, 2)
    stranger = daemon.tenant()
    assert installs(stranger, repository.submit(stranger, base)) == 2


def test_an_install_is_tried_twice(client, registry, repository):
    record = elsewhere("flaky", registry.publish("flaky", {}))
    base = repository.commit(round_of("report({ works: true });") | depending(flaky=record))
    registry.hiccups.add("flaky/-/flaky-1.0.0.tgz")
    gate = repository.submit(client, base)
    assert (gate.outcome.result, installs(client, gate)) == ("pass", 2)

    repository.commit(depending(absent=elsewhere("absent", {"version": "1.0.0"})))
    gate = repository.submit(client, base)
    (check,) = gate.outcome.checks
    assert (check.status, installs(client, gate)) == ("error", 2)
    assert "404" in check.reason


def test_an_install_reaches_only_the_registry(client, registry, repository):
    with npm.serving(npm.Registry()) as other:
        other.publish("stray", {})
        manifest = {"dependencies": {"stray": f"git+{other.url}stray.git"}}
        files = depending() | {"package.json": manifest}
        (check,) = repository.submit(client, repository.commit(round_of("") | files)).outcome.checks
    assert (check.status, other.requests) == ("error", [])


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (
            {"package.json": {"dependencies": {"a": "1"}}, "pnpm-lock.yaml": "", "yarn.lock": ""},
            "no package-lock",
        ),
        (depending(a={"resolved": "git+ssh://git@git.invalid/a.git"}), "git, file, link or workspace"),
        (depending(a={"resolved": "file:a.tgz"}), "git, file, link or workspace"),
        (depending(a={"resolved": "packages/a", "link": True}), "git, file, link or workspace"),
        ({"package.json": Path("/etc/passwd")}, "not valid JSON"),
    ],
)
def test_a_refused_package_makes_every_check_an_error_that_says_why(client, repository, files, reason):
    base = repository.commit(round_of("", 1) | round_of("", 2))
    repository.commit(files)
    gate = repository.submit(client, base, round=2)
    assert [(check.status, reason in check.reason) for check in gate.outcome.checks] == [("error", True)] * 2
    assert installs(client, gate) == 0


def test_a_vitest_round_with_a_real_lockfile_passes(client, registry, repository, tmp_path):
    registry.mirror(VITEST / "package-lock.json", tmp_path)
    folder = ".launchpad/checks/round-1"
    command = f'vitest run --no-cache --dir {folder} --reporter=json --outputFile="$LAUNCHPAD_GATE_OUT"'
    test = """
        import { describe, expect, it } from "vitest";
        import { double } from "../../../double.js";
        describe("double", () => it("doubles", () => expect([double(2), process.getuid()]).toEqual([4, 1000])));
    """
    files = {path.name: path.read_text() for path in VITEST.iterdir()}
    files |= {
        f"{folder}/check.json": {"run": command, "tests": ["double doubles"]},
        f"{folder}/a.test.js": test,
    }
    base = repository.commit(files | {"double.js": "export const double = (n) => n;"})
    gate = repository.submit(client, base)
    tests = json.loads(client.gates.transcript(gate.id))["checks"][0]["tests"]
    assert tests == [{"name": "double doubles", "status": "failed"}], client.runs.log(
        gate.outcome.checks[0].run
    )
    repository.commit({"double.js": "export const double = (n) => 2 * n;"})
    gate = repository.submit(client, base)
    assert gate.outcome.result == "pass", client.runs.log(gate.outcome.checks[0].run)

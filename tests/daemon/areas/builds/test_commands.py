"""`pinfold harness build` and `pinfold verifier build`, from the source to a result that is used."""

import json
import shutil
from pathlib import Path

import pytest

from pinfold.cli.harnesses.build import on_github
from tests.support.images import output

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[4] / "examples"
BASE = "--build-arg=BASE=builtin:python"
HARNESS = """
FROM builtin:python AS compile
COPY agent.py /
RUN (echo '#!/usr/bin/python3'; cat /agent.py) > /agent && chmod 755 /agent
FROM builtin:python
COPY --from=compile /agent /opt/agent
"""


def succeed(daemon, *arguments, **options):
    done = daemon.cli(*arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def package(tmp_path):
    return Path(shutil.copytree(EXAMPLES / "checkers/sorting", tmp_path / "my package"))


def test_a_harness_is_built_adopted_verified_and_chatted_with(daemon, builder, host):
    files = {"Dockerfile": HARNESS, "agent.py": (EXAMPLES / "harness/agent.py").read_text()}
    command = ["harness", "build", "git", "--repository", host.repository("agent", files).url]
    command += [
        "--ref=refs/heads/main",
        "--runner-pool=builders",
        "--entrypoint=/opt/agent",
        "--profile-name=mine",
    ]
    done = succeed(daemon, *command)
    assert "STEP 3/3: RUN" in done.stderr
    [made] = builder.builds.list().items
    assert (
        f"harness add release --name mine --release {made.release} --driver checkfu:acp-v1@1" in done.stdout
    )

    status = ["harness", "build", "status", made.id, "--profile-name=mine", "--adopt", "--json"]
    assert json.loads(succeed(daemon, *status).stdout)["profile"]["verified"] is False
    result = json.loads(
        succeed(daemon, *command, "--adopt", "--verify", "--sandbox=standard", "--json").stdout
    )
    assert (result["release"], result["conformance"]["state"]) == (made.release, "passed")
    assert result["profile"]["verified"] is True

    succeed(daemon, "agent", "create", "helper", "--harness=mine", "--sandbox=standard")
    succeed(daemon, "agent", "publish", "helper")
    assert "42" in succeed(daemon, "session", "chat", "helper", "--yes", input="!echo $((6 * 7))\n").stdout


def test_a_short_name_means_github():
    assert on_github("acme/agent.js") == "https://github.com/acme/agent.js"
    assert on_github("git.example/agent") == "git.example/agent"


def test_a_pending_build_is_cancelled_and_listed(daemon, client, host):
    def build(*arguments):
        return daemon.cli("harness", "build", *arguments, token=client.link.token)

    source = host.repository("waiting", {"Dockerfile": "FROM scratch"})
    options = ["--entrypoint=/a", "--pool=absent", "--no-wait", "--json"]
    made = json.loads(build("github", f"--repository={source.url}", *options).stdout)
    assert (made["state"], made["waiting_for"]["code"]) == ("pending", "no_pool")
    assert "cancelled" in build("cancel", made["id"]).stdout
    [row] = build("list").stdout.splitlines()[1:]
    assert row.split()[:4] == [made["id"], "cancelled", source.url, source.head[:12]]


def test_a_checker_is_built_pinned_in_place_and_passes_its_fixtures(daemon, package):
    contract = package / "verifier-contract.json"
    before = b"\xef\xbb\xbf" + contract.read_bytes().replace(b"\n", b"\r\n")
    contract.write_bytes(before)
    assert "order" in succeed(daemon, "verifier", "build", package / "checker", BASE, "--dry-run").stdout
    assert contract.read_bytes() == before
    done = succeed(
        daemon, "verifier", "build", ".", BASE, "--limits=memory_mb=512", "--json", cwd=package / "checker"
    )
    pinned = f'{json.loads(done.stdout)["image_ref"]}", "limits": {{"memory_mb": 512}}'
    assert contract.read_bytes() == before.replace(b'docker.io/you/sorting:pin-me"', pinned.encode())
    succeed(daemon, "verifier", "test", package)


def test_a_pushed_checker_is_pinned_by_its_registry_reference(daemon, registry, package):
    done = succeed(
        daemon, "verifier", "build", package / "checker", BASE, f"--repository={registry.address}/checkers"
    )
    reference = json.loads((package / "verifier-contract.json").read_text())["stages"][0]["implementation"]
    assert reference.startswith(f"{registry.address}/checkers@sha256:")
    assert reference in done.stdout
    assert output(daemon.tenant(), reference, "echo", "runs") == "runs\n"


def test_a_failed_build_exits_1_and_leaves_the_contract_alone(daemon, package):
    before = (package / "verifier-contract.json").read_bytes()
    (package / "checker/Dockerfile").write_text("FROM builtin:python\nRUN printf '\\033[2Jgone'; false")
    done = daemon.cli("verifier", "build", package / "checker")
    assert (done.returncode, (package / "verifier-contract.json").read_bytes()) == (1, before)
    assert "STEP 2/2" in done.stdout
    assert "\\x1b[2Jgone" in done.stderr


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--stage=none", "'order'"),
        ("--limits=memory=1", "memory"),
        ("--limits=vcpu=many", "vcpu"),
        ("--dockerfile=Other", "has no Other"),
        ("--contract=missing.json", "missing.json"),
        ("--repository=localhost/here", "registry"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_built(daemon, client, package, flag, said):
    done = daemon.cli("verifier", "build", package / "checker", BASE, flag, token=client.link.token)
    assert (done.returncode, said in done.stderr, client.builds.list().items) == (2, True, [])


def test_ignored_files_are_never_uploaded(daemon, tmp_path):
    with (tmp_path / "huge.bin").open("wb") as huge:
        huge.truncate(1200 << 20)
    (tmp_path / ".dockerignore").write_bytes("*.bin\r\nDockerfile\r\n.dockerignore\r\n".encode("utf-16"))
    (tmp_path / "Dockerfile").write_text("FROM scratch\nCOPY note /")
    (tmp_path / "note").touch()
    succeed(daemon, "verifier", "build", tmp_path, token=daemon.tenant(max_stored_mb=1).link.token)


def test_an_image_is_built_with_a_secret_and_runs_by_its_name(daemon, builder, tmp_path):
    builder.secrets.set("registry-token", "0123456789")
    step = "RUN --mount=type=secret,id=npm wc -c < /run/secrets/npm > /length"
    (tmp_path / "Dockerfile").write_text(f"FROM builtin:python\n{step}")
    done = succeed(daemon, "image", "build", tmp_path, "--name=team/tool:v1", "--secret=npm=registry-token")
    assert done.stdout.startswith("localhost/team/tool@sha256:")
    assert succeed(daemon, "run", "team/tool:v1", "--", "cat", "/length").stdout == "10\n"
    assert builder.images.get(done.stdout.strip()).names == ["localhost/team/tool:v1"]


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--secret=id=npm,src=.npmrc", "pinfold secret set NAME"),
        ("--secret=id=unset", "pinfold secret set unset"),
        ("--secret=a=login:docker.io", "secrets"),
        ("--secret=../a=b", "secrets"),
        ("--name=Two Words", "Two Words"),
        ("--dockerfile=tool/Dockerfile", "relative to that folder"),
    ],
)
def test_an_image_build_with_a_bad_flag_is_never_submitted(daemon, client, tmp_path, flag, said):
    (tmp_path / "Dockerfile").write_text("FROM scratch")
    done = daemon.cli("image", "build", tmp_path, "--name=tool", flag, token=client.link.token)
    assert (done.returncode, said in done.stderr, client.builds.list().items) == (2, True, []), done.stderr

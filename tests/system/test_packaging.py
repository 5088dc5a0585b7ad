"""Pinfold as it reaches users: installed outside the checkout, with only the dependencies that it declares."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.daemon import ACCOUNT, Daemon
from tests.system.wheels import CHECKOUT, CONSTRAINTS, build_wheel, call, pip, setup_step

pytestmark = pytest.mark.system

NEWER_PYTHON = "3.13"
#: Quick tests that between them use every dependency.
SMOKE = (
    "tests/client/test_client.py",
    "tests/client/cli/test_commands.py::test_every_command_takes_json_and_has_help",
    "tests/client/cli/test_commands.py::test_run_passes_files_variables_and_input_and_returns_the_status",
    "tests/client/cli/contracts/test_verifier.py::test_a_sealed_fixture_explains_itself_only_when_asked",
    "tests/daemon/areas/admin/test_operating.py::test_metrics_count_runs_and_leases",
    "tests/daemon/services/gateway/test_tools.py::test_a_stream_that_the_server_closes_is_resumed",
    "tests/isolation/images/test_layer.py::test_every_compression_gives_the_same_files_and_diff_id",
    "tests/isolation/net/test_upstream.py",
    "tests/protocols/test_schemas.py",
)


def newer_pythons():
    """At most one. Where there is none, the guest's tests still run on that version."""
    folders = os.get_exec_path()
    if shutil.which("pyenv"):
        versions = Path(call("pyenv", "root").strip(), "versions")
        folders = [*versions.glob(f"{NEWER_PYTHON}.*/bin"), *folders]
    for folder in folders:
        python = Path(folder, f"python{NEWER_PYTHON}")
        # A pyenv shim exists even for a version that is not selected, and then fails.
        if python.exists() and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return [pytest.param(python, id=python.name)]
    return []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    setup_step("copy_source", folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    call(*git, "init")
    call(*git, "add", "--all")
    call(*git, "commit", "--no-gpg-sign", "--message=Test")
    return folder


def outside(folder, **variables):
    """Options for a command that must know nothing of the checkout or of any other daemon."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PINFOLD_", "PYTHON"))}
    return {"cwd": folder, "env": inherited | variables}


def assert_three_verdicts(output):
    rows = {line.split()[0]: line.split() for line in output.splitlines() if line.strip()}
    assert rows["right"][1:4] == ["verified", "exited", "basic"]
    assert rows["wrong"][1:4] == ["refuted", "exited", "basic"]
    assert rows["memory-hungry"][1:4] == ["inconclusive", "out_of_memory", "basic"]


def install_and_judge(python, requirement, folder):
    call(python, "-m", "venv", folder / "venv")
    installed = folder / "venv/bin/python"
    call(installed, "-m", "pip", "install", "--no-compile", "--constraint", CONSTRAINTS, requirement)
    shutil.copytree(CHECKOUT / "examples", folder / "examples")
    return call(installed, "examples/demo/demo.py", **outside(folder))


def test_the_wheel_holds_every_module_and_data_file_and_nothing_else(wheel, repository):
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["tool"]["setuptools"]
    expected = {"pinfold/isolation/pinfold-init"}
    for package, folder in settings["package-dir"].items():
        files = call("git", "-C", repository / folder, "ls-files").splitlines()
        expected |= {f"{package.replace('.', '/')}/{file}" for file in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.fixture
def place():
    """A folder and a cgroup for the unprivileged account. Its daemon is not started."""
    with Daemon() as own:
        own.account.give(own.folder)
        yield own


def test_a_user_with_sudo_runs_the_demo_and_then_the_command_that_it_suggests(place, tmp_path):
    account, home = place.account, place.folder
    for folder in account.cgroups:
        call("chown", "-R", "0:0", folder)  # As a login's are on cgroup v1.
    setup_step("copy_source", home / "checkout")
    (rule := tmp_path / "pinfold-test").write_text(f"{ACCOUNT} ALL=(ALL) NOPASSWD: ALL\n")
    with_sudo = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /etc/sudoers.d && exec "$@"',
        rule.parent,
    ]
    options = outside(home, HOME=str(home), XDG_CACHE_HOME=str(home), PINFOLD_VENV=str(home / "venv"))
    options["env"]["PIP_COMPILE"] = "0"  # Most modules are never imported.

    # The answer is for a host with AppArmor.
    demo = account.command("sh", "-c", "echo y | checkout/scripts/demo 2>&1")
    output = call(*with_sudo, *demo, **options)
    assert_three_verdicts(output)
    assert "The tool returned: 42\n65532\n" in output
    suggested = output.rpartition("Next: ")[2]
    assert call(*account.command("sh", "-c", suggested), **options) == "42\n"


def floors():
    for text in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"]:
        found = re.match(r"([\w-]+)>=([\w.]+)", text)
        assert found, f"{text} needs a floor"
        yield f"{found[1]}=={found[2]}"


def test_it_works_with_every_dependency_at_its_floor(wheel, place):
    venv = place.folder / "venv"
    call(sys.executable, "-m", "venv", "--without-pip", venv)
    pip("--python", venv / "bin/python", "install", "--no-compile", wheel, *floors())
    # pytest and its plugins are borrowed. They come last on the path, so the floors win.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "tools.pth").write_text(f"{Path(pytest.__file__).parents[1]}\n")
    # The daemons' account cannot write bytecode here, so each would compile all that it imports.
    call(venv / "bin/python", "-c", "import pinfold.daemon.serve", **outside(place.folder))
    options = ["-x", "-Wignore", "-pno:cacheprovider", "-m", "not system"]
    call(venv / "bin/python", "-m", "pytest", *options, *SMOKE, **outside(CHECKOUT))


@pytest.mark.parametrize("python", newer_pythons() or [pytest.param(sys.executable, id="this-python")])
def test_an_install_from_a_git_url_judges_submissions(python, repository, tmp_path):
    assert_three_verdicts(install_and_judge(python, f"git+{repository.as_uri()}", tmp_path))

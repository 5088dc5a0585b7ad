"""Pinfold as it reaches users: installed outside the checkout, with only the dependencies that it declares."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.system.wheels import CHECKOUT, CONSTRAINTS, build_wheel, call, setup_step

pytestmark = pytest.mark.system

NEWER_PYTHON = "3.13"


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


def test_the_demo_installs_a_wheel_and_shows_three_verdicts_and_a_session(tmp_path):
    output = call(CHECKOUT / "scripts/demo", **outside(tmp_path, PINFOLD_VENV=str(tmp_path / "venv")))
    assert_three_verdicts(output)
    assert "The tool returned: 42\n65532\n" in output


@pytest.mark.parametrize("python", newer_pythons() or [pytest.param(sys.executable, id="this-python")])
def test_an_install_from_a_git_url_judges_submissions(python, repository, tmp_path):
    assert_three_verdicts(install_and_judge(python, f"git+{repository.as_uri()}", tmp_path))

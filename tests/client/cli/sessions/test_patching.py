import os
import subprocess

import pytest

from pinfold.cli.sessions.patching import apply_patch
from pinfold.protocols.problems import Problem
from pinfold.protocols.workspace.patches import EXECUTABLE, FILE, LINK, Version, diff


def change(path, old, new, mode=FILE):
    return b"".join(diff(path, old and Version(FILE, old), new and Version(mode, new)))


def git(*words):
    subprocess.run(["git", *words], check=True, capture_output=True)


@pytest.fixture
def project(tmp_path):
    """Below the top of a repository."""
    git("init", tmp_path)
    (folder := tmp_path / "my project").mkdir()
    (folder / "a.txt").write_bytes(b"one\n")
    return folder


@pytest.mark.parametrize("attributes", ["* text eol=crlf", "* text=auto", "* working-tree-encoding=UTF-16"])
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_the_bytes_are_the_agents_whatever_git_is_set_to_do(project, monkeypatch, attributes, end):
    (config := project.parent / ".gitconfig").write_text("[core]\nautocrlf=true\n[apply]\nwhitespace=fix\n")
    monkeypatch.setenv("HOME", str(config.parent))
    monkeypatch.setenv("GIT_DIR", str(project.parent / ".git"))
    (project / ".gitattributes").write_text(attributes)
    old, new = b"one" + end, b"one" + end + b"two " + end
    (project / "a.txt").write_bytes(old)
    patch = change("a.txt", old, new) + change("bin/caf\xe9 *", None, b"\0diff --git", EXECUTABLE)
    assert apply_patch(patch, project) == (["a.txt", "bin/caf\xe9 *"], {})
    assert (project / "a.txt").read_bytes() == new
    assert sorted(os.listdir(project)) == [".gitattributes", "a.txt", "bin"]
    assert os.access(project / "bin/caf\xe9 *", os.X_OK)


def test_if_one_file_does_not_fit_it_is_named_and_none_is_changed(project):
    (project / "b.txt").write_text("mine\n")
    with pytest.raises(Problem, match=r"(?s)Nothing was changed.*b\.txt"):
        apply_patch(change("a.txt", b"one\n", None) + change("b.txt", b"old\n", b"new\n"), project)
    assert (project / "a.txt").exists()


def test_links_and_what_the_folder_keeps_from_the_agent_are_left_out_and_named(project):
    git("init", f"--separate-git-dir={project / 'store'}", project)
    (project / "store/info/exclude").write_text("*.local\n")
    patch = change("a.txt", b"one\n", b"elsewhere", LINK)
    for path in ("env.local", "new.txt", "store/hooks/pre-commit"):
        patch += change(path, None, b"new file mode 120000\n")
    changed, left_out = apply_patch(patch, project)
    assert (changed, list(left_out)) == (["new.txt"], ["a.txt", "env.local", "store/hooks/pre-commit"])
    assert sorted(os.listdir(project)) == [".git", "a.txt", "new.txt", "store"]
    assert (project / "a.txt").read_text() == "one\n"
    assert not (project / "store/hooks/pre-commit").exists()


def test_an_empty_patch_changes_nothing(project):
    assert apply_patch(b"", project) == ([], {})


def test_a_missing_folder_and_a_missing_git_are_named(project, monkeypatch):
    patch = change("a.txt", b"one\n", None)
    with pytest.raises(Problem, match="is not a folder"):
        apply_patch(patch, project / "a.txt")
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(Problem, match="git is not on PATH"):
        apply_patch(patch, project)


def test_a_folder_outside_any_repository_keeps_its_rules_though_the_patch_empties_them(tmp_path):
    (tmp_path / ".gitignore").write_text("out/\n")
    patch = change(".gitignore", b"out/\n", b"\n") + change("out/a", None, b"made\n")
    changed, left_out = apply_patch(patch, tmp_path)
    assert (changed, list(left_out), os.listdir(tmp_path)) == ([".gitignore"], ["out/a"], [".gitignore"])

import os
import subprocess

import pytest

from pinfold.cli.sessions.mirror import Mirror
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile


@pytest.fixture(scope="module")
def scripted_agent(daemon):
    client = daemon.tenant()
    return client, published(client, verified_profile(client, release_of(SCRIPTED_AGENT)))


@pytest.fixture
def mirrored(scripted_agent, tmp_path):
    """Gives a function that writes files into `tmp_path / "project"` and opens a mirror of it."""
    (client, agent), root, talks = scripted_agent, tmp_path / "project", []

    def open_mirror(files):
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        mirror = Mirror(client, agent, root)
        talks.append(Talk(client, session=mirror.session))
        return root, mirror, talks[-1]

    yield open_mirror
    for talk in talks:
        talk.close()


def theirs(talk):
    found = "(p for p in Path().rglob('*') if p.is_file())"
    return talk.value(f"{{str(p): p.read_text() for p in {found}}}", "from pathlib import Path")


def ours(root):
    files = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): path.read_text() for path in files}


def sh(talk, script):
    assert talk.value(f"os.system({script!r})") == 0


def test_changes_go_both_ways(mirrored):
    root, mirror, talk = mirrored({"a": "1", "b": "1", "c": "1", "d/é f": "1", "was-file": "1"})
    (root / "a").write_text("user")
    (root / "b").unlink()
    sh(
        talk,
        "printf agent > c; chmod +x c; rm -r d was-file; mkdir was-file; printf 2 > 'was-file/-new\nline'",
    )
    assert mirror.sync() == []
    assert ours(root) == theirs(talk) == {"a": "user", "c": "agent", "was-file/-new\nline": "2"}
    assert os.access(root / "c", os.X_OK)


def test_ignored_files_stay_at_home_even_if_the_agent_edits_gitignore(mirrored, tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path / "project"], check=True)
    files = {
        ".gitignore": ".env\n",
        ".env": "secret",
        ".git/info/exclude": "private/\n",
        "private/a": "secret",
    }
    root, mirror, talk = mirrored(files)
    assert theirs(talk) == {".gitignore": ".env\n"}
    sh(talk, ": > .gitignore; printf planted > .env")
    for _ in range(2):
        mirror.sync()
    assert ((root / ".env").read_text(), theirs(talk)) == ("secret", {".gitignore": "", ".env": "planted"})


def test_a_file_that_the_agent_starts_to_ignore_is_not_deleted(mirrored):
    root, mirror, talk = mirrored({"a": "1"})
    sh(talk, "echo a > .gitignore")
    for _ in range(2):
        mirror.sync()
    assert ours(root) == {"a": "1", ".gitignore": "a\n"}


def test_the_users_change_is_never_overwritten(mirrored):
    root, mirror, talk = mirrored({"edited": "1", "removed": "1"})
    sh(talk, "printf agent > edited; rm removed; printf agent > new")
    for name in ("edited", "removed", "new"):
        (root / name).write_text("user")
    assert len(mirror.sync(push=False)) == 3
    assert mirror.sync() == []
    kept = dict.fromkeys(("edited", "removed", "new"), "user")
    assert theirs(talk) == kept
    assert ours(root) == kept | {"edited.pinfold-conflict": "agent", "new.pinfold-conflict": "agent"}


def test_writing_back_follows_no_link_makes_none_and_never_touches_git(mirrored, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("mine")
    (tmp_path / "project").mkdir()
    (tmp_path / "project/to-file").symlink_to(outside / "file")
    root, mirror, talk = mirrored({".git/config": "mine"})
    (root / "to-folder").symlink_to(outside)
    sh(
        talk,
        "rm to-file; echo x > to-file; mkdir .git .GIT to-folder; echo x | tee .git/config .GIT/a to-folder/file",
    )
    sh(talk, "ln -s /workspace/elsewhere link")
    notes = " ".join(mirror.sync())
    assert (ours(outside), (root / ".git/config").read_text()) == ({"file": "mine"}, "mine")
    assert sorted(path.name for path in root.iterdir()) == [".git", "to-file", "to-folder"]
    assert "link was not copied" in notes
    assert "to-folder/file was not copied" in notes


def git(*words):
    subprocess.run(["git", *words], check=True, capture_output=True)


def test_a_file_that_comes_to_be_ignored_is_no_longer_mirrored_unless_it_is_tracked(mirrored, tmp_path):
    git("init", tmp_path / "project")
    root, mirror, talk = mirrored({"tracked": "1"})
    git("-C", root, "add", "tracked")
    sh(talk, "printf KEY= > .env")
    mirror.sync()
    for name, text in {".gitignore": ".env\ntracked\n", ".env": "KEY=secret", "tracked": "2"}.items():
        (root / name).write_text(text)
    assert mirror.sync() == [".env is ignored now, so it is no longer mirrored."]
    assert theirs(talk) == ours(root) | {".env": "KEY="}
    assert (root / ".env").read_text() == "KEY=secret"


def test_the_rules_of_the_repository_above_hold_for_files_made_later_on_either_side(mirrored, tmp_path):
    git("init", tmp_path)
    (tmp_path / ".gitignore").write_text(".env\nnode_modules/\n")
    root, mirror, talk = mirrored({".gitignore": "lib/\n"})
    (root / ".env").write_text("secret")
    sh(talk, "mkdir node_modules lib; touch node_modules/a lib/a; : > .gitignore")
    [note] = mirror.sync()
    assert "such as node_modules/a" in note
    assert ours(root).keys() == {".gitignore", ".env", "lib/a"}
    assert ".env" not in theirs(talk)


@pytest.mark.parametrize("rules", ["*.pyc", "project"])
def test_a_new_file_is_mirrored_in_a_folder_that_held_only_ignored_ones(mirrored, tmp_path, rules):
    git("init", tmp_path)
    (tmp_path / ".gitignore").write_text(rules)
    root, mirror, talk = mirrored({"a": "1", "src/old.pyc": "1"})
    (root / "src/user.py").touch()
    sh(talk, "mkdir -p src; touch src/agent.py")
    assert mirror.sync() == []
    assert {"src/user.py", "src/agent.py"} <= ours(root).keys() & theirs(talk).keys()


def test_the_repository_is_left_alone_under_another_name_too(mirrored, tmp_path):
    (tmp_path / "project").mkdir()
    git("init", "--separate-git-dir", tmp_path / "project/.store", tmp_path / "project")
    root, mirror, talk = mirrored({"a": "1"})
    assert theirs(talk) == {"a": "1"}
    sh(talk, "mkdir -p .store/hooks; touch .store/hooks/pre-commit")
    mirror.sync()
    assert not (root / ".store/hooks/pre-commit").exists()

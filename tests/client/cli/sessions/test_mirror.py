import os
import subprocess

import pytest

from pinfold.cli.sessions import ledger
from pinfold.cli.sessions.mirror import Mirror
from pinfold.cli.sessions.patching import apply_patch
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
    assert "such as lib/a" in note
    assert ours(root).keys() == {".gitignore", ".env"}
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


def resumed(talk, root, session=None):
    """The mirror of a later process, and its session."""
    talk.close()
    new = talk.client.sessions.create({"resume": session or talk.id}, wait=60)
    talk.id, talk.last = new.id, 0
    return Mirror(talk.client, new, root)


def test_what_the_agent_made_while_it_was_ignored_stays_private_whatever_it_does_to_the_rules(mirrored):
    root, mirror, talk = mirrored({".gitignore": "*.key\n"})
    sh(
        talk,
        "echo out/ >> .gitignore; mkdir out .venv; echo '*' > .venv/.gitignore; touch a.key out/a .venv/a",
    )
    mirror.sync()
    sh(talk, ": > .gitignore; rm .venv/.gitignore; touch plain")
    mirror.sync()
    (root / "mine.key").write_text("secret")
    mirror = resumed(talk, root)
    assert "such as mine.key, were not copied to the agent" in mirror.sync()[0]
    assert ours(root).keys() == {".gitignore", "plain", "mine.key"}
    assert theirs(talk).keys() == {".gitignore", "plain", "a.key", "out/a", ".venv/a"}

    patch = b"".join(talk.client.sessions.patch(talk.id))
    assert b"a.key" not in patch
    (root / "plain").unlink()
    (root / ".gitignore").write_text("*.key\n")
    changed, left_out = apply_patch(patch, root, ledger.find(mirror.session.conversation, root).privacy)
    assert (changed, list(left_out)) == ([".gitignore", "plain"], [".venv/a", "out/a"])


def test_after_a_resume_both_sides_changes_are_merged_and_older_files_undo_nothing(mirrored):
    root, _, talk = mirrored(dict.fromkeys(("ours", "theirs", "both", "gone"), "1"))
    first = talk.id
    sh(talk, "printf agent | tee theirs > both")
    for name in ("ours", "both"):
        (root / name).write_text("user")
    (root / "gone").unlink()
    assert len(resumed(talk, root).sync()) == 1
    merged = {"ours": "user", "theirs": "agent", "both": "user"}
    assert (theirs(talk), ours(root)) == (merged, merged | {"both.pinfold-conflict": "agent"})

    assert "not been mirrored with these files" in resumed(talk, root, first).sync()[0]
    assert merged.items() <= ours(root).items() & theirs(talk).items()


def test_a_mirror_works_where_its_record_cannot_be_kept(mirrored, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    root, mirror, talk = mirrored({"a": "1"})
    sh(talk, "printf 2 > a")
    [note] = mirror.sync()
    assert ("set XDG_STATE_HOME" in note, ours(root)) == (True, {"a": "2"})

"""What `--git` sends. Each test unpacks the upload, and asks git what it finds there."""

import os
import tarfile
import tempfile

import pytest

from pinfold.cli.sessions.folder import Folder
from pinfold.cli.sessions.git.history import History
from pinfold.protocols.problems import Problem
from tests.support.repositories import Repository


@pytest.fixture
def project(tmp_path):
    own = Repository(tmp_path / "project")
    own.git("checkout", "--quiet", "-b", "work")
    own.first = own.commit({"a.txt": "one\n", "sub/b.txt": "b\n", ".gitignore": ".env\n"})
    own.git("tag", "-a", "-m", "First", "v1")
    own.second = own.commit({"a.txt": "two\n"})
    return own


def sent(repository, depth=None):
    folder, there = Folder(repository.folder), repository.folder.parent / "sandbox"
    with tempfile.TemporaryFile() as tar:
        folder.pack(folder.listing(), tar)
        (history := History(repository.folder, depth)).append_to(tar)
        tar.seek(0)
        with tarfile.open(fileobj=tar) as archive:
            archive.extractall(there)
    copy = Repository(there)
    copy.git("fsck", "--strict")
    copy.notes = history.notes
    return copy


def write(repository, name, text):
    (repository.folder / name).write_text(text)


def status(repository):
    return repository.git("status", "--porcelain=v2", "--branch")


def test_the_branch_its_tags_and_every_kind_of_uncommitted_change_arrive(project):
    write(project, "a.txt", "staged\n")
    write(project, "new é.txt", "staged\n")
    project.git("add", ".")
    write(project, "a.txt", "not staged\n")
    write(project, "untracked.txt", "")
    (project.folder / "sub/b.txt").unlink()
    copy = sent(project)
    assert status(copy) == status(project)
    assert (copy.git("show", ":a.txt"), copy.git("describe")) == ("staged", project.git("describe"))
    assert copy.git("rev-list", "HEAD").split() == [project.second, project.first]


def test_no_config_hook_stash_other_branch_or_ignored_file_is_anywhere_in_it(project):
    project.git("remote", "add", "origin", "https://me:hunter2@git.example.org/a.git")
    project.git("config", "http.extraHeader", "Authorization: hunter2")
    write(project, ".git/hooks/pre-commit", "hunter2")
    project.git("checkout", "--quiet", "-b", "hunter2")
    project.commit({"other.txt": "hunter2"})
    project.git("tag", "hunter2-tag")
    project.git("checkout", "--quiet", "work")
    write(project, "a.txt", "hunter2")
    project.git("stash")
    write(project, ".env", "hunter2")
    project.git("gc", "--quiet")
    copy = sent(project)
    everything = b"".join(os.fsencode(f) + f.read_bytes() for f in copy.folder.rglob("*") if f.is_file())
    assert b"hunter2" not in everything
    assert os.fsencode(project.folder) not in everything
    listing = ("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
    reachable = project.git("rev-list", "--objects", "--no-object-names", "work", "v1")
    assert set(copy.git(*listing).split()) == set(reachable.split())
    assert copy.git("for-each-ref", "--format=%(refname)").split() == ["refs/heads/work", "refs/tags/v1"]


def test_a_linked_worktree_with_a_detached_head_stands_alone(project, tmp_path):
    project.git("worktree", "add", "--detach", str(tmp_path / "linked"), project.first)
    linked = Repository(tmp_path / "linked")
    write(linked, "a.txt", "staged\n")
    linked.git("add", ".")
    assert status(sent(linked)) == status(linked)


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_a_branch_with_no_commit_yet_has_its_staged_files(tmp_path, hash_name):
    (folder := tmp_path / "new").mkdir()
    (new := Repository(folder)).git("init", "--initial-branch=trunk", f"--object-format={hash_name}")
    write(new, "a.txt", "one\n")
    new.git("add", ".")
    assert status(sent(new)) == status(new)


@pytest.mark.parametrize(("option", "depth"), [("--depth=1", None), ("--filter=blob:none", None), ("-q", 1)])
def test_a_shallow_or_partial_clone_or_a_depth_gives_a_shallow_history(project, tmp_path, option, depth):
    project.git("config", "uploadpack.allowFilter", "true")
    project.git("clone", option, project.folder.as_uri(), str(tmp_path / "clone"))
    copy = sent(Repository(tmp_path / "clone"), depth)
    assert (copy.git("rev-list", "HEAD"), copy.git("status", "--short")) == (project.second, "")
    assert bool(copy.notes) == ("filter" in option)


def test_a_merge_with_conflicts_can_be_finished_there(project):
    project.git("checkout", "--quiet", "-b", "side", project.first)
    side = project.commit({"a.txt": "side\n"})
    project.git("checkout", "--quiet", "work")
    with pytest.raises(Exception, match="exit status 1"):
        project.git("merge", "side")
    copy = sent(project)
    assert status(copy) == status(project)
    copy.commit({"a.txt": "both\n"})
    assert copy.git("rev-parse", "HEAD^1", "HEAD^2").split() == [project.second, side]


def test_what_only_looks_changed_is_not_committed_by_adding_everything(project, tmp_path):
    library = Repository(tmp_path / "library")
    library.commit({"lib.txt": ""})
    for name in ("present", "absent"):
        project.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(library.folder), name)
    project.git("config", "filter.crypt.clean", "tr a-z n-za-m")
    project.git("config", "core.autocrlf", "true")
    project.commit({".gitattributes": "*.key filter=crypt\n", "a.key": "plain", "dos.txt": "a\r\n"})
    project.commit({os.fsdecode(b"latin-\xe9"): ""})
    project.git("submodule", "deinit", "absent")
    project.git("update-index", "--assume-unchanged", "a.txt")
    write(project, "a.txt", "my own settings")
    copy = sent(project)
    copy.git("add", "--all")
    assert copy.git("write-tree") == project.git("rev-parse", "HEAD^{tree}")
    assert (copy.folder / "present/lib.txt").exists()
    assert "a.key" in copy.notes[0]


def test_a_subfolder_and_a_plain_folder_are_refused(project, tmp_path):
    with pytest.raises(Problem, match=f"Give {project.folder} as the workspace"):
        History(project.folder / "sub")
    with pytest.raises(Problem, match="needs a repository"):
        History(tmp_path)

import io
import os
from pathlib import Path

import pytest

from pinfold.cli.sessions.git.origins import Origin
from pinfold.isolation.files import trees
from pinfold.protocols.problems import Problem
from tests.support.repositories import Repository


def cloned(team, folder, **request):
    run = team.client.repositories.clone(request, wait=120)
    assert run.outcome.exit_code == 0, team.client.runs.log(run.id)
    tar = io.BytesIO(b"".join(team.client.runs.evidence(run.id, "workspace.tar")))
    folder.mkdir()
    trees.unpack(tar, folder, owner=None, max_bytes=2**24)
    return Repository(folder)


@pytest.mark.slow
def test_a_private_repository_arrives_without_its_credential_and_the_commits_come_back(team, tmp_path):
    private = team.host.repository("private", {"a.txt": "one\n"}, token=team.token)
    private.git("checkout", "-b", "feature/x")
    head = private.commit({"a.txt": "two\n"})
    private.git("checkout", "main")
    talk = team.open(tmp_path, "--repository", private.url, "--ref", "feature/x")
    seen = team.shell(
        talk, "git status -sb; git log --format=%H origin/main..; git commit --allow-empty -qm Mine"
    )
    assert seen == f"## feature/x...origin/feature/x\n{head}"
    header = next(header for _, header in team.host.requests if header).split()[1]
    everything = b"".join(team.client.sessions.workspace(talk.id)) + team.shell(talk, "env").encode()
    assert team.token.encode() not in everything
    assert header.encode() not in everything
    team.cli(private.folder, "fetch", talk.id, "--branch", "agent", check=True)
    assert private.git("log", "--format=%s", "feature/x..agent") == "Mine"
    with pytest.raises(Problem) as refusal:
        team.daemon.tenant().repositories.clone({"repository": private.url})
    assert refusal.value.code == "repository_not_found"


@pytest.mark.slow
def test_a_clone_takes_any_kind_of_ref_a_depth_and_submodules(team, tmp_path):
    library, public = team.host.repository("library", {"lib.txt": ""}), team.host.repository("public", {})
    public.git("tag", "-a", "-m", "One", "v1")
    public.git("submodule", "add", library.url, "library")
    main = public.commit({})
    public.git("update-ref", "refs/pull/1/head", pull := public.git("commit-tree", "-mx", "-pHEAD", "HEAD:"))
    asks = [
        ({"submodules": True}, "main", [main, public.head]),
        ({"ref": "v1", "depth": 1}, "", [public.head]),
        ({"ref": "refs/pull/1/head", "depth": 2}, "", [pull, main]),
        ({"repository": public.url.replace("/git/", "/plain/")}, "main", [main, public.head]),
    ]
    for number, (request, branch, commits) in enumerate(asks):
        clone = cloned(team, tmp_path / str(number), **{"repository": public.url} | request)
        assert (clone.git("branch", "--show-current"), clone.git("status", "--short")) == (branch, "")
        assert clone.git("rev-list", "HEAD").split() == commits
        assert (clone.folder / "library/lib.txt").exists() == ("submodules" in request)


@pytest.mark.slow
def test_a_clone_that_is_too_large_or_has_no_pool_names_the_fix(team):
    large = team.host.repository("large", {"old.bin": os.urandom(4_400_000)})
    large.git("rm", "old.bin")
    large.commit({})
    with pytest.raises(Problem, match=r"more than 4 MB\. Ask for a smaller depth"):
        Origin(None, repository=large.url).clone(team.client, team.agent)
    assert Origin(None, repository=large.url, depth=1).clone(team.client, team.agent).startswith("sha256:")
    with pytest.raises(Problem, match=r'kinds = \["build"\]'):
        team.daemon.tenant().repositories.clone({"repository": large.url})


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"workspace": None, "git": True}, "needs --workspace FOLDER"),
        ({"workspace": Path(), "repository": "https://git.example.org/a"}, "leave out --workspace"),
        ({"workspace": Path(), "git": True, "ref": "main"}, "needs --repository"),
        ({"workspace": Path(), "depth": 1}, "needs --git or --repository"),
    ],
)
def test_options_that_do_not_go_together_are_refused(options, fault):
    with pytest.raises(Problem, match=fault):
        Origin(**options)

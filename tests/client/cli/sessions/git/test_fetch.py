import json
import subprocess

import pytest

from pinfold.cli.sessions.git.commits import Destination
from pinfold.protocols.problems import Problem
from tests.support.agents import Talk
from tests.support.daemon import LAUNCHER
from tests.support.repositories import Repository

pytestmark = pytest.mark.slow


@pytest.fixture
def project(tmp_path):
    own = Repository(tmp_path / "project")
    own.git("checkout", "--quiet", "-b", "main")
    own.base = own.commit({"a.txt": "one\n", "sub/b.txt": ""})
    return own


def test_two_commits_come_back_and_nothing_that_the_agent_planted_runs_on_the_host(team, project, tmp_path):
    (project.folder / "mine.txt").write_text("staged\n")
    project.git("add", ".")
    talk, ran = team.open(project.folder, "--workspace", ".", "--git"), tmp_path / "ran"
    assert team.shell(talk, "git status --short; git log --format=%H") == f"A  mine.txt\n{project.base}"
    # The daemon's user could write there too, if it ran any of this.
    trap = f"touch {ran} {team.daemon.write('mark', '').with_name('ran')}"
    script = f"""
        git commit -qm 'Add mine'
        echo two >> a.txt; git commit -qam 'Say två' -m 'With a body.'
        echo three >> a.txt
        mkdir .git/hooks; echo '#!/bin/sh\n{trap}' > .git/trap; chmod +x .git/trap
        for hook in reference-transaction post-index-change post-checkout; do cp .git/trap .git/hooks/$hook; done
        echo '* filter=trap' > .gitattributes
        for key in core.fsmonitor uploadpack.packObjectsHook filter.trap.clean; do
            git config $key '{trap}; cat'
        done
    """
    team.shell(talk, script.strip())
    # The user's own config may name hooks that a mirrored agent can write.
    project.git("config", "core.hooksPath", str(hooks := tmp_path / "hooks"))
    hooks.mkdir()
    (hooks / "reference-transaction").write_text(f"#!/bin/sh\n{trap}")
    (hooks / "reference-transaction").chmod(0o755)

    live = team.cli(project.folder / "sub", "fetch", talk.id, "--branch", "agent/work", check=True)
    assert [line.split(" ", 1)[1] for line in live.stdout.splitlines()] == ["Add mine", "Say två"]
    assert "Uncommitted changes were left behind, in a.txt, .gitattributes." in live.stderr
    log = project.git("log", "--format=%an: %B", "main..agent/work")
    assert log == f"{team.agent}: Say två\n\nWith a body.\n\n{team.agent}: Add mine"
    assert (project.git("rev-parse", "HEAD"), project.git("status", "--short")) == (
        project.base,
        "A  mine.txt",
    )

    talk.close()
    (empty := Repository(tmp_path / "empty")).git("config", "core.hooksPath", str(hooks))
    ended = json.loads(team.cli(empty.folder, "fetch", talk.id, "--branch", "w", "--json", check=True).stdout)
    assert (ended["commit"], len(ended["commits"])) == (project.git("rev-parse", "agent/work"), 3)
    empty.git("fsck", "--strict")

    applied = team.cli(project.folder, "apply", talk.id, ".", check=True)
    assert applied.stdout.split() == [".gitattributes", "a.txt"]
    assert (project.folder / "a.txt").read_text() == "one\ntwo\nthree\n"
    assert not ran.exists()
    assert not team.daemon.write("mark", "").with_name("ran").exists()


def test_a_branch_only_moves_forward_unless_forced_and_unsound_commits_leave_no_trace(team, project):
    talk = team.open(project.folder, "--workspace", ".", "--git")

    def fetch(branch, force=False, **options):
        arrival = (destination := Destination(project.folder, branch)).receive(
            team.client, talk.id, **options
        )
        destination.move(arrival, talk.id, force=force)
        return arrival

    team.shell(talk, "git checkout -qb side; git commit --allow-empty -qm Side; git checkout -q main")
    first = fetch("work").summary
    assert (first.commit, first.uncommitted, first.other_refs) == (project.base, [], ["side"])
    side = fetch("work", ref="side", status=False).summary.commit
    with pytest.raises(Problem, match="has commits that the agent's work lacks"):
        fetch("work")
    assert project.git("rev-parse", "work") == side != project.base
    assert fetch("work", force=True).previous == side
    with pytest.raises(Problem, match="main is checked out"):
        fetch("main", force=True)
    with pytest.raises(Problem, match="no branch named"):
        fetch("a..b")

    hook = "printf '100755 blob %s\\tpost-checkout' $(git rev-parse :a.txt) | git mktree"
    tree = f"printf '040000 tree %s\\t.GIT' $({hook}) | git mktree"
    team.shell(talk, f"git update-ref HEAD $(git commit-tree -m Trap -p HEAD $({tree}))")
    before = sorted(project.folder.rglob("*"))
    with pytest.raises(Problem, match="hasDotgit"):
        fetch("trap")
    assert sorted(project.folder.rglob("*")) == before


def test_a_workspace_without_a_repository_says_what_to_do(team, project):
    talk = Talk(team.client, team.agent)
    for status in (True, False):
        with pytest.raises(Problem, match="Open a session with --git"):
            Destination(project.folder, "work").receive(team.client, talk.id, status=status)
    team.shell(talk, "git init -q")
    with pytest.raises(Problem, match="no commit at HEAD"):
        Destination(project.folder, "work").receive(team.client, talk.id)


def test_an_editor_gets_the_files_in_its_folder_and_the_commits_on_a_branch(team, project):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command, config = [LAUNCHER, "acp", team.agent, "--git"], (project.folder / ".git/config").read_text()
    with subprocess.Popen(command, env=team.daemon.environment(), **pipes) as bridge:

        def call(method, **params):
            request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            print(json.dumps(request), file=bridge.stdin, flush=True)
            heard = [json.loads(bridge.stdout.readline())]
            while "id" not in heard[-1]:
                heard.append(json.loads(bridge.stdout.readline()))
            return heard[-1]["result"], json.dumps(heard)

        def turn(script):
            prompt = [{"type": "text", "text": team.code(script)}]
            return call("session/prompt", sessionId=session, prompt=prompt)[1]

        session = call("session/new", cwd=str(project.folder), mcpServers=[])[0]["sessionId"]
        branch = f"pinfold/{session}"
        assert project.base in turn("git log; git config core.fsmonitor false")
        assert project.git("branch", "--list", branch) == ""
        assert f"on the branch {branch}" in turn("echo two >> a.txt; git commit -qam Two")
        assert "rewrote its history" in turn("git commit -q --amend -m Better")
        assert project.git("log", "--format=%s", f"main..{branch}") == "Better"
        assert project.git("diff", branch) == ""
        project.git("branch", "--force", branch, mine := project.commit({}))
        assert "was left alone" in turn("git commit -q --allow-empty -m More")
        assert project.git("rev-parse", branch) == mine
    assert (project.folder / ".git/config").read_text() == config


def test_a_bundle_keeps_no_copy_of_the_workspace_and_is_deleted_with_its_session(team):
    talk = Talk(team.client, team.agent)
    team.shell(talk, "git init -q; git commit --allow-empty -qm One; head -c 2000000 /dev/urandom > large")
    before = team.client.tokens.identity().tenant.usage.stored_bytes
    run = team.client.repositories.bundle(talk.id, wait=120)
    assert b" HEAD\n\nPACK" in b"".join(team.client.runs.evidence(run.id, "commits.bundle"))
    assert team.client.tokens.identity().tenant.usage.stored_bytes - before < 1_000_000
    talk.close()
    team.client.sessions.remove(talk.id)
    with pytest.raises(Problem, match="There is no run"):
        team.client.runs.get(run.id)

import gzip
import io
import subprocess
import tarfile

import pytest

from pinfold.protocols.problems import Problem
from tests.support.images import entry, tar

FILES = {
    "keep.txt": b"same\n",
    "edit.txt": b"one\r\ntwo\r\n",
    "sub dir/gone é.txt": b"bye\n",
    ".gitignore": b"*.log\n",
}
PROJECT = tar(*(entry(name, content, mode=0o644) for name, content in FILES.items()))
CHANGES = r"""
open('edit.txt', 'ab').write(b'three'); os.remove('sub dir/gone é.txt')
open('sub dir/new.bin', 'wb').write(bytes(range(256))); open('noise.log', 'w').write('x')
"""
CHANGED = {name: FILES[name] for name in ("keep.txt", ".gitignore")} | {
    "edit.txt": b"one\r\ntwo\r\nthree",
    "sub dir/new.bin": bytes(range(256)),
}


def contents(chunks):
    with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
        return {m.name: m.linkname or archive.extractfile(m).read() for m in archive if not m.isdir()}


@pytest.mark.parametrize("ended", [False, True])
def test_a_workspace_comes_out_as_a_tar_and_as_a_patch_that_git_applies(stage, tmp_path, ended):
    talk, sessions = stage.talk(gzip.compress(PROJECT)), stage.client.sessions
    talk.turn(CHANGES)
    if ended:
        talk.close()
    assert contents(sessions.workspace(talk.id)) == CHANGED | {"noise.log": b"x"}
    subprocess.run(["tar", "x"], input=PROJECT, cwd=tmp_path, check=True)
    subprocess.run(["git", "apply"], input=b"".join(sessions.patch(talk.id)), cwd=tmp_path, check=True)
    assert {
        str(p.relative_to(tmp_path)): p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()
    } == CHANGED


def test_links_and_special_files_that_the_agent_makes_are_never_followed(stage):
    outside = stage.daemon.write("outside", "the host's")
    talk, sessions = stage.talk(), stage.client.sessions
    talk.turn(f"os.symlink('{outside}', 'file'); os.symlink('{outside.parent}', 'folder'); os.mkfifo('pipe')")
    assert contents(sessions.workspace(talk.id)) == {"file": str(outside), "folder": str(outside.parent)}
    assert contents(sessions.read_files(talk.id, ["folder/outside", "pipe"])) == {}
    with pytest.raises(Problem, match="a link or a file stands where a folder should"):
        sessions.write_files(talk.id, tar(entry("folder/state/planted", b"x")))
    sessions.remove_files(talk.id, ["folder/outside", "file"])
    assert outside.read_text() == "the host's"


def test_files_that_are_written_in_belong_to_the_agent(stage):
    talk = stage.talk(PROJECT)
    stage.client.sessions.write_files(talk.id, tar(entry("new/run.sh", b"echo")))
    stage.client.sessions.remove_files(talk.id, ["keep.txt"])
    assert talk.value("[os.stat(p).st_uid for p in ('edit.txt', 'new', 'new/run.sh')]") == [65532] * 3
    assert not talk.value("os.path.exists('keep.txt')")


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"PK\x03\x04 a zip", "not a readable tar"),
        (tar(entry("../up", b"x")), "leaves the folder"),
        (gzip.compress(tar(entry("big", bytes(65 << 20))), 1), "more than 67,108,864 bytes"),
    ],
    ids=["zip", "parent", "large"],
)
def test_a_bad_workspace_is_refused_before_a_session_exists(stage, content, why):
    before = stage.client.sessions.list(limit=1).items
    with pytest.raises(Problem, match=why):
        stage.talk(content)
    assert stage.client.sessions.list(limit=1).items == before


@pytest.mark.slow
def test_the_work_of_an_agent_that_filled_its_disk_is_kept(stage):
    talk, sessions = stage.talk(PROJECT), stage.client.sessions
    fill = "for n in range(66): open(f'{n}.log', 'w').write('x' * (1 << 20))\nreceive()"
    assert talk.turn(CHANGES + fill)[-1].data["outcome"] == "failed"
    assert sessions.get(talk.id).end.reason == "out_of_disk"
    assert b"+three" in b"".join(sessions.patch(talk.id))


@pytest.mark.slow
def test_uploads_into_an_idle_session_are_refused_past_its_disk_and_nothing_is_lost(stage):
    talk, sessions, part = stage.talk(), stage.client.sessions, bytes(25 << 20)
    for name in "ab":
        sessions.write_files(talk.id, gzip.compress(tar(entry(name, part)), 1))
    with pytest.raises(Problem, match="disk") as refused:
        sessions.write_files(talk.id, gzip.compress(tar(entry("c", part)), 1))
    assert refused.value.status < 500
    assert talk.close().end.reason == "closed"
    assert contents(sessions.workspace(talk.id)) == {"a": part, "b": part}

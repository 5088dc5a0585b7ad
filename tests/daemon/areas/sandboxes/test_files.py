import gzip
import io
import os
import tarfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pinfold import Unreachable
from tests.support.daemon import eventually
from tests.support.images import entry, tar
from tests.support.sandboxes import LIMITS, Box, refusal


def test_files_go_in_and_out_and_are_listed_moved_and_removed(box):
    data = os.urandom(3 << 20)
    written = box.write_file("new/é x", io.BytesIO(data))
    assert (written.path, written.size_bytes, written.owner, written.mode) == (
        "/workspace/new/é x",
        len(data),
        "root",
        0o644,
    )
    assert (box.read("/workspace/new/é x"), box.write_file("empty", b"").size_bytes, box.read("empty")) == (
        data,
        0,
        b"",
    )
    box.sh("ln -s new link; ln -s nowhere broken; mkfifo pipe; touch \"$(printf 'z\\377')\"")
    box.mkdir("a/b")
    assert box.move("empty", "~/c/moved").path.endswith("/c/moved")
    assert [
        (e.path.removeprefix("/workspace/"), e.kind, e.target_kind) for e in box.list_files(depth=2).items
    ] == [
        ("a", "folder", None),
        ("a/b", "folder", None),
        ("broken", "link", None),
        ("link", "link", "folder"),
        ("new", "folder", None),
        ("new/é x", "file", None),
        ("pipe", "other", None),
        ("z\ufffd", "file", None),
    ]
    box.remove_file("link")
    box.remove_file("a/")
    assert box.sh("echo a* link* new/*") == "a* link* new/é x"


def test_each_refusal_has_its_code(box):
    box.sh("echo x > private; chmod 600 private; mkfifo pipe; ln -s loop loop")
    assert refusal(box.read, "missing") == refusal(box.remove_file, "missing") == (404, "file_not_found")
    assert refusal(box.read, "private", user="1000") == (403, "permission_denied")
    assert refusal(box.write_file, "/etc/new/x", bytes(2 << 20), user="1000") == (403, "permission_denied")
    assert refusal(box.read, ".") == refusal(box.write_file, "/tmp", b"") == (422, "is_a_folder")
    assert (
        refusal(box.list_files, "private")
        == refusal(box.write_file, "private/x", b"")
        == (422, "not_a_folder")
    )
    assert refusal(box.read, "pipe") == refusal(box.read, "/dev/zero") == (422, "not_a_file")
    assert refusal(box.mkdir, "/tmp") == (409, "file_exists")
    assert refusal(box.read, "loop") == (422, "file_error")
    assert refusal(box.stat, ".", user="nobody-here") == (422, "failed_to_start")
    assert (
        refusal(box.write_tar, ".", tar(entry("../x", b"")))
        == refusal(box.write_tar, ".", b"?")
        == (422, "bad_archive")
    )


def test_no_link_leads_outside_though_the_guest_keeps_swapping_them(daemon, box):
    outside = daemon.write("outside", "the host's")
    box.spawn(f"while :; do rm -rf d; ln -s {outside.parent} d; rm d; mkdir d; done")
    box.sh(f"ln -s /../..{outside} up; ln -s /proc/1/root/..{outside} through-init")
    assert (refusal(box.read, "up"), refusal(box.read, "through-init")) == (
        (404, "file_not_found"),
        (403, "permission_denied"),
    )
    for _ in range(20):
        assert refusal(box.read, "d/outside") == (404, "file_not_found")
    box.write_file(str(outside), b"the guest's")
    assert (box.read("up"), outside.read_text()) == (b"the guest's", "the host's")


def test_a_folder_goes_in_and_out_as_a_tar(client):
    tool = entry("bin/tool", b"#!/bin/sh\necho ran")
    tool[0].mode = 0o755
    box = Box(client, user="user", workspace={"blob": client.blobs.upload(tar(tool)).blob})
    box.sh("bin/tool; mkdir empty; ln -s bin/tool link; ln bin/tool twin; mkfifo pipe; seq 200000 > large")
    packed = b"".join(box.read_tar())
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert archive.getnames() == ["bin", "bin/tool", "empty", "large", "link", "twin"]
    box.write_tar("/tmp/copy", io.BytesIO(gzip.compress(packed)))
    assert (
        box.sh("cd /tmp/copy; ./link; tail -1 large; ls -d empty; stat -c %U twin")
        == "ran\n200000\nempty\nuser"
    )


def test_a_download_that_fails_midway_breaks_off(box):
    box.sh("seq 300000 > a; echo > b; chmod 600 b")
    with pytest.raises(Unreachable):
        list(box.read_tar(user="1000"))


def test_a_file_that_comes_in_small_and_large_pieces_is_written_in_order(daemon, box):
    pieces = [os.urandom(size) for size in (1, 2_000_000, *[16_384] * 40, 1_000_000, 7)]
    with daemon.http(box.client.link.token) as http:
        http.put(f"/v1/sandboxes/{box.id}/files?path=pieces", content=iter(pieces)).raise_for_status()
    assert box.read("pieces") == b"".join(pieces)


def test_an_upload_that_was_given_up_while_the_sandbox_was_queued_is_not_carried_out(daemon):
    client = daemon.tenant(max_leases=1)
    first = Box(client)
    queued = client.sandboxes.create({"limits": LIMITS}).id
    with daemon.http(client.link.token) as http:
        for content in (b"old", iter([b"old"])):
            with pytest.raises(httpx.ReadTimeout):
                http.put(f"/v1/sandboxes/{queued}/files?path=late", content=content, timeout=0.2)
    first.remove()
    assert client.sandboxes.exec(queued, {"command": ["sh", "-c", "sleep 0.1; ls"]}).stdout.text == ""
    client.sandboxes.remove(queued)


def test_changes_in_a_folder_are_followed(box):
    with ThreadPoolExecutor() as pool:
        events = box.watch(depth=2)
        first = pool.submit(next, events)
        eventually(lambda: box.mkdir(f"d{os.urandom(4).hex()}") and first.done())
    box.sh(f"cd {first.result().data['path']}; echo x > a; mv a b; rm b")
    changes = (event.data for event in events if event.data["path"].endswith(("/a", "/b")))
    assert [next(changes)["change"] for _ in range(5)] == [
        "created",
        "written",
        "moved_away",
        "created",
        "removed",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["/usr/big", "deleted"])
def test_a_full_disk_ends_the_writer_and_not_the_sandbox(box, name):
    box.write_file("work", b"kept")
    script = f"exec 3> {name}; rm -f deleted; head -c 70000000 /dev/zero >&3; sleep 999"
    assert box.run(script).ending == "out_of_disk"
    assert box.read("work") == b"kept"
    if name != "deleted":
        assert "Remove files" in box.run("true").detail
        assert refusal(box.write_file, "more", b"x") == (413, "sandbox_disk_full")
        box.pause()
        box.resume(wait=60)
        assert box.run("true").ending == "out_of_disk"
        box.remove_file(name)
    assert box.sh("cat work") == "kept"

"""What ordinary programs expect of the machine that they run on."""

import base64
import os
import tarfile
from pathlib import Path

import pytest

from tests.support import images
from tests.support.guests import output, python, shell
from tests.support.images import entry

ONE_CORE = {"vcpu": 1, "memory_mb": 256, "exact": True}
TRUE = Path("/usr/bin/true").read_bytes()


@pytest.mark.parametrize(("vcpu", "count"), [(0.5, 1), (1.5, 2)])
def test_programs_count_the_shapes_processors_but_are_pinned_to_none(client, vcpu, count):
    script = "nproc; python3 -c 'import os; print(os.cpu_count(), len(os.sched_getaffinity(0)))'"
    counts = output(shell(client, script, limits=ONE_CORE | {"vcpu": vcpu})).split()
    assert list(map(int, counts)) == [count, count, len(os.sched_getaffinity(0))]


def test_localhost_resolves_in_each_family_and_ipv4_comes_first(client):
    source = """
        from socket import *
        for flags in 0, AI_ADDRCONFIG:
            for family in AF_INET, AF_INET6, AF_UNSPEC:
                found = getaddrinfo("localhost", 80, family, SOCK_STREAM, flags=flags)
                print(*dict.fromkeys(each[4][0] for each in found))
    """
    assert (
        output(python(client, source, limits=ONE_CORE)).splitlines()
        == ["127.0.0.1", "::1", "127.0.0.1 ::1"] * 2
    )


def test_the_holes_in_a_file_are_free(client):
    source = """
        import os
        for fd in os.memfd_create("as .NET makes it"), os.open("sparse", os.O_CREAT | os.O_RDWR):
            os.ftruncate(fd, 2 << 40)
            print(os.pwrite(fd, b"x", 1 << 40))
    """
    assert output(python(client, source, limits=ONE_CORE)).split() == ["1", "1"]


def with_user(client, user):
    home = {"type": tarfile.DIRTYPE, "mode": 0o750}
    layer = images.tar(
        entry("etc/passwd", b"app:x:1500:1600::/home/app:/bin/sh\n"),
        entry("etc/group", b"app:x:1600:\ntools:x:44:app\n"),
        entry("home/app", uid=1500, gid=1600, **home),
        entry("home/app/tool", b"#!/bin/sh\nexec /opt/tools/tool\n"),
        entry("opt/tools", gid=44, **home),
        entry("opt/tools/tool", b"#!/bin/sh\nid\n"),
    )
    check = (
        '/home/app/tool && cat /input/manifest.json && echo \'{"result": "verified"}\' > /output/result.json'
    )
    packed = images.pack(base="builtin:sh", layers=[layer], User=user, Cmd=["sh", "-c", check])
    return client.images.upload(packed.archive()).image


@pytest.mark.slow
def test_commands_steps_and_checks_run_as_the_images_user_with_its_groups(client):
    image = with_user(client, "app")
    script = "/home/app/tool; echo more >> given && touch new /tmp/new && grep CapEff /proc/self/status"
    done = shell(client, script, image=image, files=[{"filename": "given", "text": ""}])
    assert output(done).splitlines() == [
        "uid=1500(app) gid=1600(app) groups=1600(app),44(tools)",
        "CapEff:\t0000000000000000",
    ]
    request = {"kind": "command", "image": image, "steps": [{"command": ["sh", "-c", script]}]}
    (step,) = client.runs.submit(request, wait=120).steps
    assert step.stdout.text.strip() == output(done)
    check = client.runs.submit({"kind": "check", "implementation": image}, wait=120)
    assert check.verdict.result == "verified"


def test_an_image_cannot_ask_for_root(client):
    assert output(shell(client, "id -u; id -G", image=with_user(client, "0:44"))).split() == ["65532"] * 2


@pytest.mark.parametrize(
    ("content", "ending", "cause"),
    [
        (
            b"#!/bin/sh\r\necho\r\n",
            "failed_to_start",
            r"(CRLF) line endings, so its first line is '#!/bin/sh\r'",
        ),
        (b"#!/usr/bin/env sh\r\necho\r\n", "exited", "(CRLF) line endings"),
        (b"\xef\xbb\xbf#!/usr/bin/python3\nprint(1)\n", "exited", "byte order mark"),
        (b"#! /usr/bin/perl -w\n", "failed_to_start", "needs the interpreter '/usr/bin/perl'"),
        (
            b"#!/workspace/other\n",
            "failed_to_start",
            "Its interpreter '/workspace/other' needs the loader '/lib",
        ),
        (TRUE.replace(b"/ld-linux", b"/ld-other"), "failed_to_start", "ld-other"),
        (TRUE[:18] + b"\x16\0" + TRUE[20:], "exited", "another kind of processor"),
    ],
    ids=["CRLF", "CRLF and env", "BOM", "interpreter", "interpreter's loader", "loader", "processor"],
)
def test_the_detail_names_what_keeps_a_program_from_starting(client, content, ending, cause):
    files = {"program": content, "other": TRUE.replace(b"/ld-linux", b"/ld-other")}
    request = {
        "kind": "command",
        "command": ["program"],
        "env": {"PATH": "/bin:/workspace"},
        "files": [
            {"filename": name, "base64": base64.b64encode(data).decode()} for name, data in files.items()
        ],
    }
    outcome = client.runs.submit(request, wait=120).outcome
    assert (outcome.ending, cause in (outcome.detail or "")) == (ending, True), outcome


def test_a_sound_program_is_blamed_for_nothing(client):
    assert shell(client, "exit 127")[0].outcome.detail is None

"""The disk limit is watched, so these try to write past the watch."""

import pytest

from tests.support.daemon import Daemon
from tests.support.guests import output, python, running, shell

pytestmark = pytest.mark.limits
LIMITS = {"vcpu": 1, "memory_mb": 32, "disk_mb": 64}


@pytest.fixture(scope="module")
def daemon():
    with Daemon(
        "[scheduler]\ncpu_overcommit = 2\n[shapes.small]\nvcpu = 1\nmemory_mb = 32\ndisk_mb = 64"
    ) as own:
        yield own.start()


def write(path, megabytes):
    return f"dd if=/dev/zero of={path} bs=1M count={megabytes} oflag=dsync status=none"


def test_scratch_is_disk_so_a_guest_may_write_more_than_its_memory(client):
    assert output(shell(client, f"{write('/tmp/a', 56)}; stat -c %s /tmp/a", limits=LIMITS)) == str(56 << 20)


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(f"{write('/tmp/a', 40)}; {write('b', 40)}; sleep 100", id="across folders"),
        pytest.param(f"{write('/tmp/a', 40)}; {write('b', 25)}", id="just before the exit"),
        pytest.param(
            f"{write('a', 40)}; exec 7<a; rm a; {write('b', 40)}; sleep 100", id="in a deleted file"
        ),
        pytest.param("seq 17000 | xargs touch; sleep 100", id="in empty files"),
    ],
)
def test_one_budget_covers_all_that_a_guest_writes(client, script):
    neighbour = running(client, limits=LIMITS)
    assert shell(client, script, limits=LIMITS)[0].outcome.ending == "out_of_disk"
    assert client.runs.get(neighbour.id).state == "running"


def test_space_cannot_be_claimed_without_writing_it(client):
    source = """
        import ctypes, errno, os
        libc = ctypes.CDLL(None, use_errno=True)
        libc.fallocate(os.open("a", os.O_CREAT | os.O_WRONLY), 1, ctypes.c_long(0), ctypes.c_long(1 << 30))
        print(ctypes.get_errno() == errno.EOPNOTSUPP)
    """
    assert output(python(client, source, limits=LIMITS)) == "True"

import io
import os
import signal
import socket
import tarfile

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.guests import processes
from tests.support.sandboxes import LIMITS, Box, refusal

CHANGES = """echo kept > /usr/note; chown 1200:1300 /usr/note; chmod 640 /usr/note; ln /usr/note twin
    ln -s /usr/note link
    rm /usr/bin/seq; rm -r /usr/lib/python3*/json; mkdir $(echo /usr/lib/python3.*)/json; mkfifo pipe
    python3 -c "f = open('sparse', 'wb'); f.seek(1 << 30); f.write(b'x'); f.truncate(2 << 30)"
    rm /.pinfold-init /etc/group; echo forged > /.pinfold-init; mkfifo /etc/group"""
SEEN = """stat -c '%u %g %a %h' twin; cat link; ls /usr/bin/seq /usr/lib/python3.*/json/* 2>/dev/null
    stat -c %F pipe /etc/group; stat -c %s sparse
    python3 -c "f = open('sparse', 'rb'); f.seek(1 << 30); print(f.read(2))"; head -c 4 /.pinfold-init"""
EXPECTED = "1200 1300 640 2\nkept\nfifo\nregular file\n2147483648\nb'x\\x00'\n\x7fELF"


def settled(box, state):
    return eventually(lambda: (found := box.get()).state == state and found)


def test_a_pause_frees_the_lease_and_keeps_every_change_but_those_to_what_the_runtime_reads(client, box):
    box.sh(CHANGES)
    box.spawn("exec sleep 60190")
    paused = box.pause()
    assert (paused.state, paused.reason.code, processes("60190")) == ("paused", "paused", [])
    assert 0 < paused.saved_bytes < 1 << 20
    run = client.runs.get(paused.run)
    assert (run.sandbox, run.outcome.ending, run.evidence) == (box.id, "exited", [])
    assert refusal(box.run, "true") == (409, "sandbox_paused")
    assert box.resume(wait=60).state == box.resume().state == "running"
    assert (box.sh(SEEN), box.processes().items) == (EXPECTED, [])


@pytest.mark.slow
@pytest.mark.parametrize("paused", [False, True])
def test_a_snapshot_starts_sandboxes_and_runs_of_its_tenant_alone(daemon, client, box, paused):
    box.sh("echo kept > note; rm /usr/bin/seq")
    if paused:
        box.pause()
    image = box.snapshot("mine:1").image
    box.remove()
    assert Box(client, image="mine:1").sh("cat note; ls /usr/bin/seq 2>/dev/null; echo > other") == "kept"
    assert client.run(["seq"], image=image).ending == "failed_to_start"
    assert refusal(client.images.remove, image) == (409, "image_in_use")
    assert refusal(daemon.tenant().sandboxes.create, {"image": image}) == (422, "image_not_found")


def test_removal_ends_it_for_good_and_gives_its_storage_back(client, box):
    def stored():
        return client.tokens.identity().tenant.usage.stored_bytes

    box.write_file("large", bytes(range(256)) * 20_000)
    box.pause()
    assert stored() > 5_000_000
    assert box.remove().state == box.remove().state == "ended"
    assert stored() < 100_000
    assert refusal(box.resume) == refusal(box.run, "true") == refusal(box.pause) == (409, "sandbox_ended")


@pytest.mark.slow
def test_an_idle_sandbox_pauses_and_a_call_resumes_it_but_a_call_at_work_is_not_idle(client):
    box, doomed = Box(client, idle_seconds=1), Box(client, idle_seconds=0.1, on_idle="remove")
    first = box.get().run
    assert (box.sh("echo kept > note; sleep 1.5; echo awake"), box.get().run) == ("awake", first)
    assert (settled(box, "paused").reason.code, settled(doomed, "ended").reason.code) == ("idle", "idle")
    assert box.sh("cat note") == "kept"
    box.change({"idle_seconds": 1e-9})
    settled(box, "paused")
    assert box.sh("cat note") == "kept"


@pytest.mark.slow
def test_it_expires_at_its_timeout_which_can_be_moved(client):
    timed = {"limits": LIMITS | {"timeout_seconds": 600}}
    removed, paused, spared = (
        Box(client, **timed),
        Box(client, on_timeout="pause", **timed),
        Box(client, **timed),
    )
    assert spared.change({"timeout_seconds": None}).expires_at is None
    removed.pause()
    for box in (removed, paused):
        box.change({"timeout_seconds": 0.1})
    assert {settled(removed, "ended").reason.code, settled(paused, "paused").reason.code} == {"expired"}
    assert [each.id for each in client.sandboxes.list(state="running").items] == [spared.id]


def test_a_queued_sandbox_says_why_and_can_be_paused_before_it_has_run(daemon):
    client = daemon.tenant(max_leases=1)
    first = Box(client, labels={"team": "red"})
    queued = client.sandboxes.create({"limits": LIMITS}, wait=0.05)
    assert (queued.state, queued.waiting_for.code) == ("queued", "tenant_leases")
    assert client.sandboxes.pause(queued.id).state == "paused"
    assert [each.id for each in client.sandboxes.list(labels={"team": "red"}).items] == [first.id]
    first.remove()
    assert client.sandboxes.resume(queued.id, wait=60).state == "running"
    client.sandboxes.remove(queued.id)


@pytest.mark.parametrize(
    ("request_", "code"),
    [
        ({"egress": ["example.org:443"]}, "invalid_request"),
        ({"secrets": {"KEY": "missing"}}, "secret_not_found"),
        ({"workspace": {"text": "not a tar"}}, "bad_workspace"),
        ({"user": "../x"}, "invalid_request"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_stored(client, request_, code):
    assert refusal(client.sandboxes.create, request_) == (422, code)
    assert client.sandboxes.list().items == client.runs.list().items == []


@pytest.fixture(scope="module")
def own():
    with Daemon("[scheduler]\nspare_sandboxes = 0") as daemon:
        yield daemon.start()


@pytest.mark.slow
def test_it_survives_a_kill_of_the_daemon_with_its_processes_and_its_secret_is_in_no_record(own):
    client = own.client()
    client.secrets.set("key", b"hunter2-60191")
    box = Box(client, secrets={"KEY": "key"})
    process = box.spawn("echo before; read line; echo $line ${#KEY}", stdin=True)
    box.python("kept = 42")
    own.kill()
    own.start()
    assert box.python("kept").text == "42"
    box.input(process, b"after\n")
    assert "".join(event.data.get("text", "") for event in box.events(process)) == "before\nafter 13\n"
    assert (box.sh("echo ${#KEY}"), len(client.runs.get(box.get().run).attempts)) == ("13", 1)
    box.pause()
    with tarfile.open(fileobj=io.BytesIO(backup := b"".join(client.host.backup()))) as archive:
        assert box.get().saved_bytes in [member.size for member in archive]
    assert b"hunter2-60191" not in backup + own.log().encode()


@pytest.mark.slow
@pytest.mark.parametrize(("end", "reason"), [(Daemon.kill_worker, "interrupted"), (Daemon.stop, "stopped")])
def test_its_files_outlast_the_worker_and_a_stop_and_the_next_call_resumes_it(own, end, reason):
    box = Box(own.client())
    box.sh("echo kept > /usr/note")
    end(own)
    if own.process.poll() is not None:
        own.start()
    assert settled(box, "paused").reason.code == reason
    assert box.sh("cat /usr/note") == "kept"
    box.remove()


@pytest.mark.slow
def test_a_pause_whose_files_could_not_be_saved_says_so(own):
    box = Box(own.client())
    box.sh("echo old > note")
    box.pause()
    box.resume(wait=60)
    box.sh("echo new > note")
    os.kill(own.worker_pid(), signal.SIGSTOP)
    box.pause(wait=0)
    for record in own.state_dir.glob("scratch/sandboxes/*.json"):
        record.unlink()
    own.kill_worker()
    assert settled(box, "paused").reason.code == "lost"
    box.resume(wait=60)
    assert box.sh("cat note") == "old"
    box.remove()


@pytest.mark.slow
def test_egress_is_the_operators_list_or_part_of_it(own):
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as two:
        ports = [each.getsockname()[1] for each in (one, two)]
        listed = [f"127.0.0.1:{port}" for port in ports]
        assert own.reload(f"[egress]\nsandbox = {listed}")
        probe = f"""import os, socket
for port in {ports}:
    proxy = socket.create_connection(("127.0.0.1", int(os.environ["https_proxy"].split(":")[2])))
    proxy.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n" % port)
    print(proxy.recv(12)[9:].decode())"""
        for request, statuses in (({}, "200\n200\n"), ({"egress": listed[1:]}, "403\n200\n")):
            assert (
                Box(own.client(), **request).exec({"command": ["python3", "-c", probe]}).stdout.text
                == statuses
            )
        assert Box(own.client(), egress=[]).sh("echo $https_proxy") == ""


@pytest.mark.slow
def test_retention_ends_what_stays_paused_and_then_forgets_it(own):
    box = Box(own.client())
    box.pause()
    assert own.reload("[retention]\ndays = 0.000001\nsweep_seconds = 0.1")
    own.restart()
    eventually(lambda: box.id not in [each.id for each in box.client.sandboxes.list().items])

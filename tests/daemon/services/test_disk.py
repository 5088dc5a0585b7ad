"""One tenant fills the disk. On a real daemon, whose state is a small filesystem in a mount namespace of its own."""

import base64
import os
import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from pinfold import Problem
from pinfold.daemon.services import disk as disk_module
from pinfold.daemon.services.disk import PLENTY_BYTES, PLENTY_SECONDS, SHARES, DiskSpace, Intake
from pinfold.protocols.limits import MB
from pinfold.store.store import StorageUnavailable
from tests.support import images
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.daemon import Daemon, eventually
from tests.support.engine_rig import FakeDisk
from tests.support.faulty_registry import FaultyRegistry
from tests.support.guests import output, request, shell

FLOOR_MB, HEADROOM_MB = 16, 32


class OnSmallState(Daemon):
    def command(self):
        options = f"size=400m,mode=700,uid={self.account.uid},gid={self.account.gid}"
        mount = f'mount -t tmpfs -o {options} none {self.state_dir} && exec "$@"'
        return ["unshare", "--mount", "--propagation=private", "sh", "-c", mount, "-", *super().command()]

    def start(self):
        (self.state_dir / "admin.token").touch()  # The real one is hidden in the namespace.
        super().start()
        self.inside = Path(f"/proc/{self.process.pid}/root{self.state_dir}")
        self.token = (self.inside / "admin.token").read_text().strip()
        return self

    def worker_pid(self):
        return int((self.inside / "worker.lock").read_text()) if self.process.poll() is None else None

    def free_mb(self):
        return shutil.disk_usage(self.inside).free / MB

    def leave_free(self, mb):
        """As another program would."""
        with (self.inside / "filler").open("wb") as filler:
            if mb is not None:
                os.posix_fallocate(filler.fileno(), 0, int((self.free_mb() - mb) * MB))


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    with images.registry(tmp_path_factory.mktemp("registry")) as registry, FaultyRegistry(registry) as front:
        yield front


@pytest.fixture(scope="module")
def small(front):
    config = f"[sandbox]\nmin_free_mb = {FLOOR_MB}\n[images]\nplain_http = ['{front.address}']"
    with OnSmallState(config, fresh=True) as daemon:
        assert output(shell(daemon.start().client(), "echo ready")) == "ready"
        yield daemon
        assert daemon.stop() == 0


@pytest.fixture
def daemon(small):
    yield small
    small.leave_free(None)
    small.http().get("/healthz")  # It sees that there is room, and so forgets the shares.


def refused(call, *arguments):
    with pytest.raises(Problem) as caught:
        call(*arguments)
    return (caught.value.status, caught.value.code) == (507, "storage_unavailable")


def inline(size, name="a"):
    return {"filename": name, "base64": base64.b64encode(os.urandom(size)).decode()}


def test_shares_of_the_headroom_never_reach_the_floor(tmp_path):
    floor = FakeDisk()
    floor.spare, disk = 100 * MB, DiskSpace(tmp_path, floor, 64)
    for tenant in range(40):
        with suppress(StorageUnavailable):
            while floor.spare > 0:
                Intake(disk, str(tenant)).add(10_000)
                floor.spare -= 10_000
        assert floor.spare > 64 * MB * (1 - 1 / SHARES) ** (tenant + 1) - 10_000


@pytest.mark.slow
def test_uploads_stop_well_above_the_floor_and_deleting_frees_them_at_once(daemon):
    hog, other, kept = daemon.tenant(), daemon.tenant(), []
    daemon.leave_free(FLOOR_MB + HEADROOM_MB + 20)
    for size in (4 * MB, 200_000):
        assert refused(lambda n: [kept.append(hog.blobs.upload(os.urandom(n))) for _ in range(1000)], size)
    chunked = daemon.http(hog.link.token).post("/v1/blobs", content=iter([os.urandom(MB)] * 40))
    assert chunked.status_code == 507
    small_files = [inline(60_000, f"f{n}") for n in range(20)]
    assert refused(hog.runs.submit, request("true", files=small_files))
    assert refused(hog.runs.submit, request("true", files=[inline(4 * MB)]))
    assert refused(hog.images.upload, images.pack({"a": os.urandom(MB)}, base=None).archive())
    assert daemon.free_mb() > FLOOR_MB + HEADROOM_MB * 0.9

    # A guest's input is not stored, so it gets as far as the route.
    stdin = daemon.http(hog.link.token).post("/v1/sandboxes/none/processes/none/input", content=bytes(4 * MB))
    assert stdin.status_code == 404

    assert output(shell(other, "wc -c <a", files=[inline(200_000)])) == "200000"
    assert other.blobs.upload(os.urandom(200_000))
    assert daemon.http().get("/healthz").status_code == 200

    for blob in kept:
        hog.blobs.delete(blob.blob)
    assert daemon.free_mb() > FLOOR_MB + HEADROOM_MB + 15
    assert hog.blobs.upload(os.urandom(4 * MB))


@pytest.mark.slow
def test_a_refused_file_goes_at_once_and_one_that_a_run_needs_stays(daemon):
    client, before = daemon.tenant(), set(os.listdir(daemon.inside / "data/blobs"))
    with pytest.raises(Problem, match="image"):
        client.runs.submit(request("true", files=[inline(MB)], image="localhost/none"))
    eventually(lambda: set(os.listdir(daemon.inside / "data/blobs")) == before)

    blob = client.blobs.upload(os.urandom(MB)).blob
    shell(client, "true", files=[{"filename": "a", "blob": blob}])
    client.blobs.delete(blob)
    assert output(shell(client, "wc -c <a", files=[{"filename": "a", "blob": blob}])) == str(MB)


@pytest.mark.system
def test_an_image_stays_out_of_the_headroom_and_its_runs_wait_for_room(daemon, front):
    client = daemon.tenant()
    daemon.leave_free(FLOOR_MB + HEADROOM_MB + 1)
    large = front.push(images.pack({"a": os.urandom(4 * MB)}, base=None))
    assert refused(client.runs.submit, request("true", image=large))

    image = images.pack({"a": os.urandom(MB)}, base="builtin:sh")
    daemon.leave_free(None)
    front.answer = lambda asked: "/blobs/" in asked.path and daemon.leave_free(FLOOR_MB + HEADROOM_MB - 1)
    run = client.runs.submit(request("wc -c </a", image=front.push(image)))
    eventually(lambda: client.runs.get(run.id).waiting_for.code == "host")
    front.reset()
    daemon.leave_free(None)
    assert client.runs.get(run.id, wait=60).outcome.exit_code == 0


@pytest.mark.slow
def test_a_workspace_is_not_copied_into_the_headroom(daemon):
    client = daemon.client()
    talk = Talk(client, published(client, verified_profile(client, release_of(SCRIPTED_AGENT))))
    talk.turn("open('work', 'wb').write(bytes(8 << 20))")
    daemon.leave_free(FLOOR_MB + HEADROOM_MB + 1)
    http, path = daemon.http(), f"/v1/sessions/{talk.id}/workspace"
    assert http.get(path).status_code == 507
    assert http.post(f"{path}/write", content=images.tar(images.entry("a", bytes(8 * MB)))).status_code == 507
    assert http.post(f"{path}/write", content=images.tar(images.entry("a", b"small"))).status_code == 200
    daemon.leave_free(None)
    assert len(http.get(path).content) > 8 * MB
    talk.close()


def test_only_a_look_that_finds_plenty_stands_and_only_for_a_moment(tmp_path, monkeypatch):
    now = 100.0
    monkeypatch.setattr(disk_module, "time", SimpleNamespace(monotonic=lambda: now))
    floor = FakeDisk()
    disk = DiskSpace(tmp_path, floor, HEADROOM_MB)

    def is_short(spare):
        floor.spare = spare
        return disk.shortage() is not None

    assert [is_short(PLENTY_BYTES), is_short(-1)] == [False, True]
    assert [is_short(PLENTY_BYTES + HEADROOM_MB * MB), is_short(-1)] == [False, False]
    now += PLENTY_SECONDS
    assert is_short(-1)

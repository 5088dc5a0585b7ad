"""Debian's own package manager, as root in a kept sandbox, with an archive on loopback."""

import hashlib
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import toolchains
from tests.support.sandboxes import Box
from tests.system.wheels import call

pytestmark = pytest.mark.system


@pytest.fixture
def archive(tmp_path):
    """Its address. It has `hello`."""
    call("apt-get", "download", "hello", cwd=tmp_path)
    [package] = tmp_path.glob("*.deb")
    fields = subprocess.check_output(["dpkg-deb", "--field", package], text=True)
    digest, size = hashlib.sha256(package.read_bytes()).hexdigest(), package.stat().st_size
    (tmp_path / "Packages").write_text(
        f"{fields}Filename: ./{package.name}\nSize: {size}\nSHA256: {digest}\n"
    )
    with ThreadingHTTPServer(
        ("127.0.0.2", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"127.0.0.2:{server.server_port}"
        server.shutdown()


def test_a_package_outlasts_a_pause_and_a_restart_and_ten_sandboxes_start_from_its_snapshot(
    start_daemon, archive
):
    daemon = start_daemon(f'[egress]\nsandbox = ["{archive}"]')
    client = daemon.client()
    box = Box(client, image=toolchains.image(client, "debian"), limits={"memory_mb": 256})
    box.write_file("/etc/apt/sources.list", f"deb [trusted=yes] http://{archive}/ ./\n".encode())
    box.sh("apt-get update && apt-get install -y hello && useradd --create-home app")
    assert box.pause().state == "paused"
    daemon.stop()
    daemon.start()
    box.resume(wait=60)
    assert box.sh("hello; pwd", user="app", cwd="~") == "Hello, world!\n/home/app"
    box.snapshot("greeter")
    copies = [Box(client, image="greeter") for _ in range(10)]
    copies[0].sh("apt-get remove -y hello")
    assert [copy.run("hello").exit_code for copy in copies] == [127, *[0] * 9]

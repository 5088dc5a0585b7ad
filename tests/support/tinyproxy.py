"""A company's outbound proxy: tinyproxy on loopback, which wants a login."""

import base64
import re
import socket
import subprocess
from contextlib import contextmanager

from tests.support.daemon import eventually

PASSWORD = "s3cret-of-the-proxy"
SECRETS = (PASSWORD, base64.b64encode(f"pinfold:{PASSWORD}".encode()).decode())


class Tinyproxy:
    def __init__(self, port, log):
        self.url, self._log = f"http://pinfold:{PASSWORD}@127.0.0.1:{port}", log

    def asked(self):
        """Each request's method and target."""
        return re.findall(r"Request \(file descriptor \d+\): (\S+ \S+)", self._log.read_text())


@contextmanager
def tinyproxy(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (log := folder / "tinyproxy.log").touch()
    (config := folder / "tinyproxy.conf").write_text(
        f'Port {port}\nListen 127.0.0.1\nBasicAuth pinfold {PASSWORD}\nLogFile "{log}"\nTimeout 60\n'
    )
    with subprocess.Popen(["tinyproxy", "-d", "-c", config]) as process:
        try:
            eventually(lambda: "Accepting connections" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield Tinyproxy(port, log)
        finally:
            process.kill()

"""An npm registry on loopback, and real packages to test with."""

import base64
import hashlib
import io
import json
import ssl
import subprocess
import tarfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/"
        self.documents = {}
        self.requests = []
        #: Paths that answer 404 once.
        self.hiccups = set()

    def serve_tls(self, folder):
        """Switch to HTTPS, before the first request. Returns the certificate to trust."""
        key, certificate = folder / "registry.key", folder / "registry.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry"
        names = ["-addext", "subjectAltName=DNS:localhost"]
        subprocess.run(
            [*make.split(), *names, "-keyout", key, "-out", certificate], check=True, capture_output=True
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"https://localhost:{self.server_port}/"
        return certificate

    def add(self, name, version, tarball, manifest=None):
        """Serve a tarball, and return its record for a lockfile."""
        path = f"{name}/-/{name.split('/')[-1]}-{version}.tgz"
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        release = {
            **(manifest or {}),
            "name": name,
            "version": version,
            "dist": {"tarball": self.url + path, "integrity": integrity},
        }
        self.documents[path] = tarball
        versions = json.loads(self.documents.get(name, "{}")).get("versions", {}) | {version: release}
        self.documents[name] = json.dumps({"name": name, "versions": versions}).encode()
        return {"version": version, "integrity": integrity}

    def publish(self, name, files, **manifest):
        """Make version 1.0.0 of a package from its files."""
        files = {"package.json": json.dumps({"name": name, "version": "1.0.0", **manifest}), **files}
        out = io.BytesIO()
        with tarfile.open(fileobj=out, mode="w:gz") as tar:
            for path, text in files.items():
                member = tarfile.TarInfo(f"package/{path}")
                member.size, member.mode = len(text.encode()), 0o755
                tar.addfile(member, io.BytesIO(text.encode()))
        return self.add(name, "1.0.0", out.getvalue())

    def mirror(self, lockfile, folder):
        """Serve what a lockfile installs on this machine, fetched through the machine's own npm settings."""
        arch = subprocess.check_output(["node", "-p", "process.arch"], text=True).strip()
        host = {"os": "linux", "cpu": arch, "libc": "glibc"}
        wanted = {
            f"{record.get('name', path.rpartition('node_modules/')[2])}@{record['version']}": record
            for path, record in json.loads(lockfile.read_text())["packages"].items()
            if path and all(value in record.get(key, [value]) for key, value in host.items())
        }
        command = ["npm", "pack", "--json", "--prefer-offline", "--ignore-scripts", *wanted]
        for packed in json.loads(subprocess.check_output(command, cwd=folder)):
            tarball = (folder / packed["filename"].lstrip("@").replace("/", "-")).read_bytes()
            self.add(packed["name"], packed["version"], tarball, wanted[packed["id"]])

    def mirror_package(self, package, folder):
        """Serve a package and all that it needs. None of it runs."""
        (folder / "package.json").write_text("{}")
        options = [
            "--package-lock-only",
            "--prefer-offline",
            "--ignore-scripts",
            "--no-audit",
            "--loglevel=error",
        ]
        subprocess.run(["npm", "install", *options, package], cwd=folder, check=True)
        self.mirror(folder / "package-lock.json", folder)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path).lstrip("/")
        self.server.requests.append(path)
        body = None if path in self.server.hiccups else self.server.documents.get(path)
        self.server.hiccups.discard(path)
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(registry):
    thread = threading.Thread(target=registry.serve_forever, kwargs={"poll_interval": 0.05})
    thread.start()
    try:
        yield registry
    finally:
        registry.shutdown()
        thread.join()
        registry.server_close()

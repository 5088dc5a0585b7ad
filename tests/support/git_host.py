"""A git host on loopback: git's own `http-backend` behind a small server."""

import base64
import contextlib
import datetime
import ipaddress
import os
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
}


class Repository:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        folder.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments, stdin=None):
        options = {"cwd": self.folder, "env": ENVIRONMENT, "capture_output": True, "text": True}
        return subprocess.run(["git", *arguments], input=stdin, check=True, **options).stdout.strip()

    def commit(self, files):
        """Each file is text, bytes, or a Path for a link to it. Gives the commit."""
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content.encode() if isinstance(content, str) else content)
            self.git("add", name)
        self.git("commit", "--allow-empty", "--message=change")
        self.git("update-server-info")
        return self.git("rev-parse", "HEAD")


class Handler(BaseHTTPRequestHandler):
    """`/git/NAME` is a smart host, `/old/NAME` one without protocol 2, and `/plain/NAME` only files."""

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body)

    def do_GET(self):
        host = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        host.requests.append((self.path, self.headers.get("Authorization")))
        path, _, query = self.path.partition("?")
        if path in host.pages:
            return host.pages[path](self)
        _, style, name, rest = [*path.split("/", 3), "", ""][:4]
        name = name.removesuffix(".git")
        if name in host.tokens:
            secret = base64.b64encode(f"x-access-token:{host.tokens[name]}".encode()).decode()
            if self.headers.get("Authorization") != f"Basic {secret}":
                return self.reply(401, **{"WWW-Authenticate": "Basic"})
        if style == "plain":
            file = host.folder / name / ".git" / rest
            return self.reply(200, file.read_bytes()) if file.is_file() else self.reply(404)
        variables = {
            "GIT_PROJECT_ROOT": str(host.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", "") if style == "git" else "",
            "PATH_INFO": f"/{name}/{rest}",
            "QUERY_STRING": query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
        }
        backend = subprocess.run(
            ["git", "http-backend"], input=self.body, env=ENVIRONMENT | variables, capture_output=True
        )
        head, _, body = backend.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return self.reply(int(headers.pop("Status", "200")[:3]), body, **headers)

    do_POST = do_GET


class GitHost(ThreadingHTTPServer):
    def __init__(self, folder, tls):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        #: Each request's path and Authorization header.
        self.requests = []
        #: The token of each private repository, and a function of the Handler for any other path.
        self.tokens, self.pages = {}, {}
        if tls:
            self.ca_file = folder / "authority.pem"
            self.socket = certify(self.ca_file).wrap_socket(self.socket, server_side=True)

    def repository(self, name, files, token=None):
        repository = Repository(self.folder / name, f"{self.url}/git/{name}")
        repository.head = repository.commit(files)
        if token:
            self.tokens[name] = token
        return repository


def certify(certificate_file):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=git host"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    certificate_file.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    (key_file := certificate_file.with_suffix(".key")).write_bytes(private_pem(key))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_file, key_file)
    return context


def private_pem(key):
    form = serialization.PrivateFormat.TraditionalOpenSSL
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())


@contextlib.contextmanager
def git_host(folder, tls=False):
    """The daemon needs `[egress] build = [host.address]`, and with TLS `[builds] ca_file = host.ca_file`."""
    folder.mkdir(parents=True, exist_ok=True)
    with GitHost(folder, tls) as host:
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield host
        finally:
            host.shutdown()

"""Images for tests: packed from files, saved as OCI archives, and pushed to a real registry."""

import atexit
import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import shutil
import socket
import ssl
import subprocess
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
import zstandard

from pinfold.daemon.services.images import builtin
from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import OCI_INDEX, OCI_LAYER, OCI_MANIFEST, describe, digest_of, encode
from pinfold.protocols.problems import Problem

LOGIN = {"username": "pusher", "password": "s3cret é"}
_HTPASSWD = "pusher:$2b$04$f2JFh3lMBWifJg/.NS6aFeos5SmzCrXqBJubQOnqAotx3kioK2KFi\n"
COMPRESSORS = {
    "": bytes,
    "+gzip": functools.partial(gzip.compress, compresslevel=1, mtime=0),
    "+zstd": zstandard.compress,
}


def entry(name, data=b"", **fields):
    """One tar entry. `fields` are those of TarInfo, such as type, linkname, uid or mode."""
    header = tarfile.TarInfo(name)
    header.size, header.mode = len(data), 0o755
    for field, value in fields.items():
        setattr(header, field, value)
    return header, data


def tar(*entries):
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w") as archive:
        for header, data in entries:
            archive.addfile(header, io.BytesIO(data))
    return output.getvalue()


def _entries(name, content):
    if isinstance(content, Path) and content.is_dir():
        yield entry(name, type=tarfile.DIRTYPE)
        for child in sorted(content.iterdir()):
            if child.name != "__pycache__":
                yield from _entries(f"{name}/{child.name}", child)
    elif isinstance(content, Path):
        yield entry(name, content.read_bytes())
    else:
        yield entry(name, content.encode() if isinstance(content, str) else content)


@functools.cache
def _blob_store():
    folder = Path(tempfile.mkdtemp(prefix="pinfold-images-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return ImageBlobStore(folder)


@functools.cache
def _base(name):
    """A built-in image's layers. `builtin:sh` is only their lowest: 12 MB of shell and utilities."""
    if name == "builtin:sh":
        return _base("builtin:python")[:1]
    return _blob_store().manifest(builtin.pack(name, _blob_store())).layers


@dataclass
class Packed:
    manifest: bytes
    #: Bytes or a file for each digest, the manifest's own aside.
    blobs: dict

    @property
    def digest(self):
        return digest_of(self.manifest)

    @property
    def descriptor(self):
        return describe(json.loads(self.manifest)["mediaType"], self.digest, len(self.manifest))

    def read(self, digest):
        blob = self.blobs[digest]
        return blob.read_bytes() if isinstance(blob, Path) else blob

    def files(self, name):
        named = self.descriptor | {"annotations": {"org.opencontainers.image.ref.name": name}}
        yield "oci-layout", encode({"imageLayoutVersion": "1.0.0"})
        yield "index.json", encode({"schemaVersion": 2, "manifests": [named]})
        yield f"blobs/sha256/{self.digest[7:]}", self.manifest
        for digest in self.blobs:
            yield f"blobs/sha256/{digest[7:]}", self.read(digest)

    def archive(self, name="localhost/test:latest"):
        """An OCI archive, for `client.images.upload`."""
        return tar(*(entry(member, data) for member, data in self.files(name)))

    def save(self, path, name="localhost/test:latest"):
        """Write that archive, for `pinfold image import`."""
        path.write_bytes(self.archive(name))
        return path


def pack(
    files=None,
    *,
    base="builtin:python",
    layers=(),
    compression="+gzip",
    architecture=ARCHITECTURE,
    history=False,
    **process,
):
    """An image of `base` (or None), then raw tar `layers`, then `files`.

    `files` maps a path in the image to text, bytes, a file or a folder; all are root's, mode 755. In a
    built-in base /bin and /lib are links, so put programs in /usr/local/bin. `process` holds the config's
    own keys: Entrypoint, Cmd, Env, WorkingDir.
    """
    lower = _base(base) if base else ()
    blobs = {layer.digest: _blob_store().blob(layer.digest) for layer in lower}
    described = [describe(OCI_LAYER, layer.digest, layer.size) for layer in lower]
    diff_ids = [layer.digest for layer in lower]
    if files:
        entries = [item for name, content in files.items() for item in _entries(name.lstrip("/"), content)]
        layers = [*layers, tar(*entries)]
    for layer in layers:
        packed = COMPRESSORS[compression](layer)
        blobs[digest_of(packed)] = packed
        described.append(describe(OCI_LAYER + compression, digest_of(packed), len(packed)))
        diff_ids.append(digest_of(layer))
    config = encode(
        {
            "os": "linux",
            "architecture": architecture,
            "config": {"Env": builtin.ENV, **process},
            "rootfs": {"type": "layers", "diff_ids": diff_ids},
            **({"history": [{"created": "2000-01-01T00:00:00Z"}] * len(diff_ids)} if history else {}),
        }
    )
    return Packed(manifests.write_manifest(config, described), blobs | {digest_of(config): config})


def index(platforms):
    """A multi-platform image from a mapping such as {"linux/amd64": packed}."""
    entries, blobs = [], {}
    for platform, image in platforms.items():
        fields = dict(zip(("os", "architecture", "variant"), platform.split("/"), strict=False))
        entries.append(image.descriptor | {"platform": fields})
        blobs |= image.blobs | {image.digest: image.manifest}
    return Packed(encode({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}), blobs)


class Registry:
    """The daemon needs `[images] plain_http = [registry.address]` to use it."""

    def __init__(self, address, client):
        self.address = address
        self._client = client

    def push_blob(self, repository, digest, content):
        if self._client.head(f"/v2/{repository}/blobs/{digest}").status_code != 200:
            location = httpx.URL(self._client.post(f"/v2/{repository}/blobs/uploads/").headers["location"])
            self._client.put(location.copy_add_param("digest", digest), content=content).raise_for_status()

    def push_manifest(self, repository, tag, manifest, media_type=OCI_MANIFEST):
        url, headers = f"/v2/{repository}/manifests/{tag}", {"content-type": media_type}
        self._client.put(url, content=manifest, headers=headers).raise_for_status()
        return f"{self.address}/{repository}@sha256:{hashlib.sha256(manifest).hexdigest()}"

    def push(self, image, repository="test/image", tag="latest"):
        """Gives the pinned reference."""
        children = [child["digest"] for child in json.loads(image.manifest).get("manifests", ())]
        for digest in image.blobs.keys() - set(children):
            self.push_blob(repository, digest, image.read(digest))
        for digest in children:
            self.push_manifest(repository, digest, image.read(digest))
        return self.push_manifest(repository, tag, image.manifest, image.descriptor["mediaType"])


@contextlib.contextmanager
def registry(folder, *, certificate=None, locked=False):
    """Run the Distribution project's registry on loopback, with its files in `folder`.

    It has TLS if given a file from `git_host.certify`. A `locked` one serves only LOGIN.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "version": 0.1,
        "log": {"level": "error", "accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder)}},
        "http": {"addr": address, "secret": "test"},
    }
    if certificate:
        config["http"]["tls"] = {"certificate": str(certificate), "key": str(certificate.with_suffix(".key"))}
    if locked:
        (folder / "htpasswd").write_text(_HTPASSWD)
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    url = f"{'https' if certificate else 'http'}://{address}"
    trust = bool(certificate) and ssl.create_default_context(cafile=certificate)
    (folder / "config.yml").write_text(json.dumps(config))
    command = ["docker-registry", "serve", folder / "config.yml"]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=300) as client,
    ):
        try:
            while True:
                assert server.poll() is None, "docker-registry did not start"
                with contextlib.suppress(httpx.ConnectError):
                    client.get("/v2/")
                    break
                time.sleep(0.05)
            yield Registry(address, client)
        finally:
            server.kill()


def output(client, image, *command):
    """What a command prints in the image. It must succeed."""
    run = client.runs.submit({"kind": "command", "image": image, "command": command or None}, wait=120)
    log = client.runs.log(run.id).decode()
    assert run.outcome.exit_code == 0, (run, log)
    return log


def refusal(function, *arguments, **options):
    with pytest.raises(Problem) as caught:
        function(*arguments, **options)
    return caught.value


def privately(*command):
    """`command`, with its mounts in a namespace of its own. A rootless podman or buildah makes one itself."""
    return [*(["unshare", "--mount"] if os.geteuid() == 0 else []), *map(str, command)]


def podman(folder, *arguments):
    """Podman with its storage in `folder`. Gives its output."""
    places = [f"--root={folder}/root", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp"]
    options = ["--storage-driver=overlay", "--events-backend=none", "--cgroup-manager=cgroupfs"]
    command = privately("podman", *places, *options, *arguments)
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    return done.stdout

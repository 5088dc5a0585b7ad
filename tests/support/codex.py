"""The third-party agent `codex-acp`, fetched with npm and packed into an image. It runs only in a sandbox."""

import io
import os
import platform
import re
import subprocess
import tarfile
from pathlib import Path

from pinfold.protocols.acp.pins import MODEL_PORT
from tests.support import npm
from tests.support.images import pack

VERSION = "0.16.0"
#: For each machine: npm's name for it, and the package's SHA-512.
PACKAGES = {
    "x86_64": ("x64", "xs5zZBLpJuciEbZNx6ZSNL0qCa9h3i/zWpj40sp6QtF+L4Ow/7qzHdBzboGhHdcz1jrLedfZeRFDA2Elj8TLMA=="),
    "aarch64": ("arm64", "8HaZGWVPVs1N6yqImLCKlnlcYTYc9BMCEhaVJk0ON9lyofhK9mOBBAHQndKC4Scqq5JLUHQIOyb8+jwHUe3hSQ=="),
}  # fmt: skip
LIBRARIES = ("libz.so.1", "libssl.so.3", "libcrypto.so.3", "libgcc_s.so.1", "libm.so.6")

ENTRYPOINT = "/opt/codex/codex-acp"
_GATEWAY = (
    f'name="gw",base_url="http://127.0.0.1:{MODEL_PORT}/v1",env_key="OPENAI_API_KEY",wire_api="responses"'
)
_SETTINGS = (
    'model_provider="gw"',
    'model="any"',
    f"model_providers.gw={{{_GATEWAY}}}",
    # Its own sandbox needs namespaces, which ours does not let it make.
    'sandbox_mode="danger-full-access"',
    "analytics.enabled=false",
    'otel.metrics_exporter="none"',
    "check_for_update_on_startup=false",
    "features.plugins=false",
    "features.apps=false",
)
ARGS = [word for setting in _SETTINGS for word in ("-c", setting)]


def _program():
    architecture, integrity = PACKAGES[platform.machine()]
    package = f"@zed-industries/codex-acp-linux-{architecture}@{VERSION}"
    with tarfile.open(fileobj=io.BytesIO(npm.fetch(package, integrity)), mode="r|gz") as members:
        return next(members.extractfile(m).read() for m in members if m.name == "package/bin/codex-acp")


def image():
    path = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    known = subprocess.run(["ldconfig", "-p"], capture_output=True, text=True, check=True, env=path).stdout
    files = {
        f"/opt/codex/lib/{name}": Path(re.search(rf"\t{re.escape(name)} .* => (.*)", known)[1])
        for name in LIBRARIES
    }
    environment = ["PATH=/usr/bin", "LD_LIBRARY_PATH=/opt/codex/lib"]
    return pack(files | {ENTRYPOINT: _program()}, base="builtin:sh", compression="", Env=environment)

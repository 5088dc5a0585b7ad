"""Images with real compilers and runtimes, made from Debian's packages and kept in the tests' cache."""

import fcntl
import hashlib
import tempfile
from pathlib import Path

from tests.support import images
from tests.system.wheels import CACHE, call

SUITE = "bookworm"
BASE = "dash,bash,coreutils,grep,sed"
PACKAGES = {
    "gcc": "g++,python3",
    "go": "golang-go",
    "rust": "rustc",
    "java": "openjdk-17-jdk-headless",
    "node": "nodejs",
    "debian": "apt",
}
#: The packages are only unpacked, which is several times quicker. This does the rest of their work.
FINISH = """
rm -rf dev etc/apt etc/hostname etc/resolv.conf var/cache var/lib usr/share/doc usr/share/locale usr/share/man
rm -rf usr/lib/jvm/*/jmods usr/share/go-*/test usr/lib/gcc/*/*/lto1 usr/bin/*lto-dump*
[ ! -e usr/bin/gcc ] || ln -s gcc usr/bin/cc
[ ! -e usr/bin/g++ ] || ln -s g++ usr/bin/c++
for tool in usr/lib/jvm/java-17-*/bin/*; do [ ! -e "$tool" ] || ln -s "/$tool" usr/bin; done
[ ! -e usr/bin/python3 ] || chroot . /usr/bin/python3 -m compileall -qq /usr/lib/python3.11
"""
FINISH_DEBIAN = (
    "rm -rf dev etc/apt/sources.list etc/apt/apt.conf.d/*mmdebstrap etc/resolv.conf usr/share/locale"
)


def archive(name):
    """The path of an OCI archive, for `pinfold image import`. `gcc` has gcc, g++ and python3."""
    recipe = repr((SUITE, BASE, PACKAGES[name], FINISH))
    folder = CACHE / "toolchains"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.tar"
    with (folder / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            for older in folder.glob(f"{name}-*.tar"):
                older.unlink()
            with tempfile.TemporaryDirectory(dir=folder) as work:
                _build(name, Path(work)).rename(path)
    return path


def image(client, name):
    """Import the image for the client's tenant, and give its pinned reference."""
    with archive(name).open("rb") as file:
        imported = client.images.upload(file)
    assert client.images.get(imported.image, wait=120).state == "available"
    return imported.image


def _build(name, work):
    root, layer = work / "root", work / "layer.tar"
    call(
        *("unshare", "--mount", "--propagation=private", "mmdebstrap", "--mode=root"),
        # A package manager needs its database, so there the packages are really installed.
        "--variant=apt" if name == "debian" else "--variant=extract",
        *(f"--include={BASE},{PACKAGES[name]}", SUITE, root),
    )
    call("sh", "-ec", FINISH_DEBIAN if name == "debian" else FINISH, cwd=root)
    call("tar", "--create", "--numeric-owner", "--file", layer, "--directory", root, ".")
    packed = images.pack(base=None, layers=[layer.read_bytes()], compression="+zstd")
    return packed.save(work / "image.tar", f"localhost/{name}:{SUITE}")

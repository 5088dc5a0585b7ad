"""The built-in images, assembled offline from the host's own programs.

Each is a stack of recipes, one layer apiece, so they share their common layers. The same host files
always give the same digest.
"""

import contextlib
import importlib.util
import inspect
import marshal
import os
import shutil
import site
import struct
import subprocess
import sys
import sysconfig
import warnings
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from pinfold.daemon.services.images.blob_store import ImageBlobStore
from pinfold.daemon.services.images.layer_builder import LayerBuilder, find_program, is_elf, list_libraries
from pinfold.isolation.net import trust
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.worker.errors import BadImage

ENV = ("PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8")
ASK_TIMEOUT_SECONDS = 60

_UTILITIES = """
    [ awk base64 basename bash cat chgrp chmod chown cmp comm cp cut date dd df diff dirname du echo env expr
    false find grep gzip head hostname id install kill ln ls md5sum mkdir mkfifo mktemp mv nice nohup nproc
    od paste printenv printf pwd readlink realpath rm rmdir sed seq setsid sha256sum sleep sort split stat
    sync tail tar tee test timeout touch tr true truncate uname uniq wc which whoami xargs yes
"""
_TERMINALS = ("xterm", "xterm-256color")
_PASSWD = b"""\
root:x:0:0:root:/root:/bin/sh
user:x:1000:1000:user:/tmp:/bin/sh
guest:x:65532:65532:guest:/tmp:/bin/sh
nobody:x:65534:65534:nobody:/nonexistent:/bin/false
"""
_GROUP = b"root:x:0:\nuser:x:1000:\nguest:x:65532:\nnogroup:x:65534:\n"
#: What the host added to the standard library, and what is no use without a screen or a compiler.
_NOT_STANDARD = (
    *("site-packages", "dist-packages", "sitecustomize", "usercustomize", "EXTERNALLY-MANAGED", "config-"),
    *("test", "idlelib", "tkinter", "turtle", "lib-dynload/_tkinter", "lib-dynload/_test"),
)
#: What a manylinux wheel may use without bringing it, beyond the parts of glibc that every image has.
_MANYLINUX = """
    libstdc++.so.6 libatomic.so.1 libz.so.1 libexpat.so.1 libresolv.so.2 libnsl.so.1 libanl.so.1 libmvec.so.1
    libglib-2.0.so.0 libgobject-2.0.so.0 libgthread-2.0.so.0
    libX11.so.6 libXext.so.6 libXrender.so.1 libICE.so.6 libSM.so.6 libGL.so.1
"""
_PIP = b"#!/usr/bin/python3\nimport sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"
_ZONES = Path("/usr/share/zoneinfo")
#: The host's own zone, and two more copies of all the others.
_NOT_ZONES = ("localtime", "posix", "right")
#: Servers and bridges to other systems. Each is a 2 MB copy of most of git.
_NOT_GIT_CLIENT = ("git-daemon", "git-http-", "git-imap-send", "git-shell", "git-cvs", "git-svn", "scalar")
_UNCHECKED_HASH = struct.pack("<I", 1)
_DISTRIBUTION_MODULES = Path("/usr/share/nodejs")


def _ask(*argv: str | Path) -> Path:
    try:
        answer = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=ASK_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        raise BadImage(f"this host has no working {argv[0]}; install it") from None
    return Path(answer.stdout.strip()).resolve()


def _shell(builder: LayerBuilder) -> None:
    for name, target in {"bin": "usr/bin", "sbin": "usr/bin", "lib": "usr/lib", "lib64": "usr/lib"}.items():
        builder.link(name, target)
    builder.link("usr/sbin", "bin")
    builder.link("usr/lib64", "lib")
    for name in ("dev", "home", "proc", "root", "run", "sys", "usr/lib", "usr/local/bin"):
        builder.folder(name)
    builder.folder("tmp", 0o1777)
    builder.folder("var/tmp", 0o1777)
    builder.data("etc/passwd", _PASSWD)
    builder.data("etc/group", _GROUP)
    builder.data("etc/nsswitch.conf", b"passwd: files\ngroup: files\nhosts: files dns\n")
    # Mozilla's list, not the host's, which may name the operator's own authorities.
    builder.file("etc/ssl/certs/ca-certificates.crt", trust.public_bundle())
    builder.link("usr/lib/ssl/cert.pem", "/etc/ssl/certs/ca-certificates.crt")
    builder.programs(["sh"], required=True)
    builder.programs(_UTILITIES.split())
    builder.programs(["clear", "tput"])
    for terminfo in ("/usr/share/terminfo/x", "/lib/terminfo/x"):
        if Path(terminfo, "xterm").exists():
            builder.tree("usr/share/terminfo/x", Path(terminfo), lambda name: name not in _TERMINALS)
            break
    for locale in ("usr/lib/locale/C.utf8", "usr/lib/locale/C.UTF-8"):
        builder.tree(locale, Path("/", locale))
    builder.tree("usr/share/zoneinfo", _ZONES, lambda name: name in _NOT_ZONES)
    builder.link("etc/localtime", "/usr/share/zoneinfo/Etc/UTC")


def _bytecode(source: Path, path: str) -> bytes:
    """Return a module's bytecode. The root is read-only, so the module would otherwise be compiled in every run."""
    text, status = source.read_bytes(), source.stat()
    magic, source_hash = importlib.util.MAGIC_NUMBER, importlib.util.source_hash(text)
    try:
        cached = Path(importlib.util.cache_from_source(source, optimization="")).read_bytes()
    except OSError:
        cached = b""
    dated = struct.pack("<III", 0, int(status.st_mtime) & 0xFFFFFFFF, status.st_size)
    if cached.startswith(magic) and (cached[4:16] == dated or cached[8:16] == source_hash):
        code = cached[16:]
    else:
        with warnings.catch_warnings(action="ignore"):
            # Later formats record which objects this process happens to share, which varies.
            code = marshal.dumps(compile(text, f"/{path}", "exec", dont_inherit=True, optimize=0), 2)
    return magic + _UNCHECKED_HASH + source_hash + code


def _pip(builder: LayerBuilder, library: Path) -> None:
    """Add pip, both installed for the image's own Python and as wheels for `venv`."""
    wheels = library / "ensurepip/_bundled"
    if folder := sysconfig.get_config_var("WHEEL_PKG_DIR"):
        wheels = Path(folder)
        builder.tree(folder.strip("/"), wheels, lambda name: not name.startswith(("pip-", "setuptools-")))
    packages = site.getsitepackages(["/usr"])[-1].lstrip("/")
    if (installed := importlib.util.find_spec("pip")) and installed.origin:
        # Unlike a wheel it has bytecode, which would take longer to make than all the rest of the image.
        source = Path(installed.origin).parent
        builder.tree(f"{packages}/pip", source, lambda name: name.endswith(("__pycache__", ".exe")))
    elif wheel := max(wheels.glob("pip-*.whl"), default=None):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():
                if not member.is_dir():
                    builder.data(f"{packages}/{member.filename}", archive.read(member))
    else:
        return
    builder.data("usr/bin/pip", _PIP, 0o755)
    builder.link("usr/bin/pip3", "pip")


def _python(builder: LayerBuilder) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    home = f"usr/lib/{library.name}"
    builder.file("usr/bin/python3", Path(getattr(sys, "_base_executable", sys.executable)).resolve())
    builder.link("usr/bin/python", "python3")
    builder.link(f"usr/bin/{library.name}", "python3")
    builder.tree(home, library, lambda name: name.startswith(_NOT_STANDARD) or "__pycache__" in name)
    _pip(builder, library)
    builder.libraries(_MANYLINUX.split())
    for path, entry in list(builder.entries.items()):
        if path.endswith(".py") and isinstance(entry.content, Path):
            folder, _, module = path.removesuffix(".py").rpartition("/")
            cached = f"{folder}/__pycache__/{module}.{sys.implementation.cache_tag}.pyc"
            with contextlib.suppress(SyntaxError):  # lib2to3 keeps samples of Python 2.
                builder.data(cached, _bytecode(entry.content, path))


def _git(builder: LayerBuilder) -> None:
    builder.programs(["git"], required=True)
    commands = _ask(find_program("git") or "git", "--exec-path")
    # git looks for its commands at the path that it was built with.
    home = str(commands).lstrip("/")
    builder.tree(home, commands, lambda name: name.startswith(_NOT_GIT_CLIENT))
    for name in ("git", "git-upload-pack", "git-receive-pack", "git-upload-archive"):
        builder.link(f"{home}/{name}", "/usr/bin/git")
    builder.folder("usr/share/git-core/templates")


def _node(builder: LayerBuilder) -> None:
    node = _ask("node", "--print", "process.execPath")
    builder.file("usr/bin/node", node)
    if node.parent == Path("/usr/bin") and any(Path("/usr/lib").glob("*/libnode.so.*")):
        # Debian's node loads parts of itself from here, and its npm is spread over the whole folder.
        builder.tree("usr/share/nodejs", _DISTRIBUTION_MODULES)
        builder.link("usr/share/node_modules", "nodejs")
    npm = node.with_name("npm").resolve().parent.parent
    if (npm / "bin/npm-cli.js").exists():
        home = "usr/share/nodejs/npm"
        if home not in builder.entries:
            home = "usr/lib/node_modules/npm"
            builder.tree(home, npm, lambda name: name in ("docs", "man", "npmrc") or "__pycache__" in name)
        builder.link("usr/bin/npm", f"/{home}/bin/npm-cli.js")
        builder.link("usr/bin/npx", f"/{home}/bin/npx-cli.js")


def _check_buildah(program: Path) -> None:
    """Refuse a buildah that is not a working binary. Only it and its libraries are copied, so a script would fail."""
    with contextlib.suppress(OSError):
        if is_elf(program) and os.access(program, os.X_OK) and " not found" not in list_libraries([program]):
            return
    raise BadImage("[builds] buildah must name buildah's own binary, and one that runs on this host")


def _buildah(builder: LayerBuilder) -> None:
    if chosen := builder.chosen.get("buildah"):
        _check_buildah(chosen)
    builder.programs(["buildah"], required=True)
    # Fetches go to the operator's own git hosts, so this image trusts whom the host trusts.
    if authorities := trust.host_bundle():
        builder.file("etc/ssl/certs/ca-certificates.crt", authorities)
    # Newer versions do not start without this helper, though a build that only changes root never runs it.
    builder.link("usr/libexec/podman/netavark", "/usr/bin/false")
    builder.data("etc/containers/containers.conf", b'[network]\nnetwork_config_dir = "/run/networks"\n')
    builder.data("etc/subuid", b"")
    builder.data("etc/subgid", b"")
    builder.data("etc/containers/policy.json", b'{"default": [{"type": "insecureAcceptAnything"}]}\n')


#: Each image's default command and its layers, lowest first.
RECIPES: dict[str, tuple[str, tuple[Callable[[LayerBuilder], None], ...]]] = {
    "builtin:python": ("python3", (_shell, _python)),
    "builtin:node": ("node", (_shell, _git, _node)),
    "builtin:git": ("sh", (_shell, _python, _git)),
    "builtin:build": ("sh", (_shell, _python, _git, _buildah)),
}


def stamp(chosen: Mapping[str, Path] | None = None) -> str:
    """Hash the state of the host's programs. Every upgrade of a library counts, as it rewrites the loader's cache."""
    programs = [sys.executable, *map(shutil.which, ("node", "npm", "git", "buildah", "sh"))]
    others = [__file__, inspect.getfile(LayerBuilder), "/etc/ld.so.cache", str(_ZONES)]
    files = [Path(name) for name in (*programs, *others, *(chosen or {}).values()) if name]
    facts = [(str(file.resolve()), file.stat().st_mtime_ns) for file in files if os.path.exists(file)]
    return manifests.digest_of(repr((facts, chosen or {})).encode())


def pack(name: str, blob_store: ImageBlobStore, chosen: Mapping[str, Path] | None = None) -> str:
    """Write the image's blobs, and return its digest."""
    command, recipes = RECIPES[name]
    builders: list[LayerBuilder] = []
    layers = []
    for recipe in recipes:
        recipe(builder := LayerBuilder(chosen))
        builder.add_libraries(below=builders[:1])
        builders.append(builder)
        # Not compressed: that would take longer than all the rest, and zlib's output varies by version.
        with contextlib.closing(blob_store.draft()) as draft:
            for chunk in builder.chunks():
                draft.write(chunk)
            draft.keep()
        layers.append(manifests.describe(manifests.OCI_LAYER, draft.digest, draft.size))
    config = manifests.encode(
        {
            "os": "linux",
            "architecture": ARCHITECTURE,
            "config": {"Env": ENV, "Cmd": [command]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
            "history": [{"created_by": f"pinfold: {recipe.__name__.lstrip('_')}"} for recipe in recipes],
        }
    )
    blob_store.put(config)
    return blob_store.put(manifests.write_manifest(config, layers))

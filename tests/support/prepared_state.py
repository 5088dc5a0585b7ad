"""A state directory that holds the default image already. Assembling that is most of a new daemon's cost."""

import fcntl
import hashlib
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pinfold
from pinfold.daemon.services.images import builtin

#: The code that decides what the prepared files hold.
SOURCES = ("store", "isolation/images", "daemon/services/images")
#: A daemon only adds and deletes files in these folders, so all copies may share them.
LINKED = ("data/images", "cache/layers")
#: A daemon writes to these, or looks at their age.
COPIED = ("data/pinfold.db", "cache/.pinfold", "cache/layers/*.json")


def copy_into(state_dir, cache, account, prepare):
    """Fill an empty state directory. `prepare` is a context manager that gives a stopped daemon's."""
    installation = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
    home = cache / "states" / f"{account.uid}-{installation}"
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        prepared = home / _version()
        if not prepared.exists():
            for older in home.glob("*/"):
                shutil.rmtree(older)
            with prepare() as made:
                _forget_tokens(made / "data/pinfold.db")
                _copy(made, home / "draft", account)
            (home / "draft").rename(prepared)
        _copy(prepared, state_dir, account)


def _version():
    package = Path(pinfold.__file__).parent
    sources = sorted(path for name in SOURCES for path in (package / name).rglob("*") if path.is_file())
    # Layers belong to subordinate ids, and a daemon distrusts those that an earlier boot did not sync.
    host = map(Path, ("/etc/subuid", "/etc/subgid", "/proc/sys/kernel/random/boot_id"))
    version = hashlib.sha256(builtin.stamp().encode())
    for path in (Path(__file__), *host, *sources):
        if path.suffix != ".pyc":
            version.update(path.read_bytes())
    return version.hexdigest()[:16]


def _forget_tokens(database):
    with closing(sqlite3.connect(database)) as db:
        db.executescript("DELETE FROM tokens; DELETE FROM audit;")


def _copy(source, target, account):
    """The admin token and the signing key stay behind, so each daemon makes its own."""
    target.mkdir(exist_ok=True)
    how = "--link" if source.stat().st_dev == target.stat().st_dev else "--reflink=auto"
    subprocess.run(["cp", "--archive", "--parents", how, *LINKED, target], cwd=source, check=True)
    for name in [path.relative_to(source) for pattern in COPIED for path in source.glob(pattern)]:
        (target / name).unlink(missing_ok=True)
        account.give(shutil.copy(source / name, target / name))

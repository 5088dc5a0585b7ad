"""The last release, built from this repository's history, for tests and benchmarks to run beside today's code.

`Daemon(env=release.environment(), fresh=True)` is the released daemon. It runs on today's dependencies.
"""

import fcntl
import os
import subprocess
import sys
import tempfile
from pathlib import Path

COMMIT = "2b5ee0b"
ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("PINFOLD_TEST_CACHE", "/var/cache/pinfold-test"))


def install():
    """The folder that holds the release's `pinfold` package. It is built on first use, and anyone can read it."""
    folder = CACHE / f"release-{COMMIT}"
    with (CACHE / "release.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as work:
                source, built = Path(work, "source"), Path(work, "built")
                source.mkdir()
                subprocess.run(["tar", "-x", "-C", source], input=_archive(), check=True)
                pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
                subprocess.run([*pip, "--target", built, source], check=True, umask=0o022)
                built.rename(folder)
    return folder


def environment():
    """Variables under which Python and `pinfold` import the release in place of today's code."""
    return {"PYTHONPATH": str(install())}


def _archive():
    # The tests run as root, in a checkout that root may not own.
    git = ["git", "-c", f"safe.directory={ROOT}", "-C", ROOT]
    done = subprocess.run([*git, "archive", COMMIT], capture_output=True)
    if done.returncode:
        raise RuntimeError(
            f"The last release, commit {COMMIT}, cannot be read from {ROOT}. It needs a clone with its "
            f"history; in a shallow one, run `git fetch --unshallow`. git said: {done.stderr.decode().strip()}"
        )
    return done.stdout

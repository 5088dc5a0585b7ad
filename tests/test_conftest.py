"""The tests do not depend on how they were started."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

CHILD = "umask; grep SigIgn /proc/self/status; echo ${GIT_DIR-}${NOTIFY_SOCKET-}${PINFOLD_URL-}"


@pytest.mark.slow
def test_a_child_starts_alike_from_a_background_job_a_git_hook_or_a_service():
    code = (
        f"import subprocess, tests.conftest as c; c.pytest_configure(); subprocess.run({CHILD!r}, shell=True)"
    )
    done = subprocess.run(
        ["sh", "-c", 'trap "" INT QUIT HUP; umask 077; exec "$@"', "-", sys.executable, "-c", code],
        env=os.environ | dict.fromkeys(("GIT_DIR", "NOTIFY_SOCKET", "PINFOLD_URL"), "/nonexistent"),
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["0022", "SigIgn:", "0" * 16], done.stderr

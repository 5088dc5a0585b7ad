import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.daemon import Offline

pytestmark = pytest.mark.system


def test_the_javascript_sdk_works_with_no_network(tmp_path):
    shutil.copytree(Path(__file__).with_name("javascript"), tmp_path, dirs_exist_ok=True)
    subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    with Offline('[e2b]\nlisten = "127.0.0.1:7421"') as daemon:
        daemon.start()
        url = "http://127.0.0.1:7421"
        variables = [f"E2B_API_URL={url}", f"E2B_SANDBOX_URL={url}", f"E2B_API_KEY={daemon.token}"]
        command = daemon.beside("env", "-i", *variables, shutil.which("node"), "program.mjs")
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr

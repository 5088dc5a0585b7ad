"""This checkout, packed as users get it."""

import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
CONSTRAINTS = CHECKOUT / "constraints.txt"
CACHE = Path(os.environ.get("PINFOLD_TEST_CACHE", "/var/cache/pinfold-test"))


def call(*command, **options):
    """Run a command and give its output, which a failure shows."""
    words = [str(word) for word in command]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def setup_step(*words):
    """Run a function of the scripts' own."""
    return call("bash", "-c", 'source "$0" && "$@"', CHECKOUT / "scripts/setup.bash", *words)


def pip(*arguments):
    return call(sys.executable, "-m", "pip", *arguments)


def build_wheel(folder):
    """As scripts/install does it, in an environment that holds nothing of the tests'."""
    setup_step("need_venv", folder / "venv")
    setup_step("build_wheel", folder / "venv", folder)
    (wheel,) = folder.glob("pinfold-*.whl")
    return wheel

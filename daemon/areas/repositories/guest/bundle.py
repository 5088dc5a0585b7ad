"""Bundles the commits of an agent's repository. Git runs on a copy, here, where it can reach nothing.

Reads /work/order.json. Leaves /work/summary.json and perhaps /work/commits.bundle, or /work/failure.txt.
"""

import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

WORK = Path("/work")
ORDER = json.loads((WORK / "order.json").read_text())
STORE = Path(ORDER["git_dir"])
#: Git settings. The first two turn off what would only get in the way, and the others keep git within the sandbox's
#: memory.
SETTINGS = (
    "core.fsmonitor=false",
    "core.hooksPath=/dev/null",
    "core.bigFileThreshold=32m",
    "pack.windowMemory=64m",
    "pack.deltaCacheSize=32m",
    "pack.threads=1",
)
MAX_NAME_LENGTH = 1024


def fail(detail: str) -> NoReturn:
    (WORK / "failure.txt").write_text(detail)
    sys.exit(1)


def ask(*words: str, lines: Iterable[str] = ()) -> str | None:
    """Run git, and return its output, or None if it fails."""
    command = ["git", f"--git-dir={STORE}", "--work-tree=.", "--no-optional-locks", "--no-replace-objects"]
    command += [word for setting in SETTINGS for word in ("-c", setting)]
    stdin = "".join(f"{line}\n" for line in lines).encode()
    done = subprocess.run([*command, *words], input=stdin, stdout=subprocess.PIPE, check=False)
    return None if done.returncode else done.stdout.decode(errors="replace")


def git(*words: str, lines: Iterable[str] = ()) -> str:
    if (answer := ask(*words, lines=lines)) is None:
        fail("git cannot read the workspace's repository. If the agent was using it, try again.")
    return answer


def some(names: list[str]) -> list[str]:
    return [name[:MAX_NAME_LENGTH] for name in names[: ORDER["max_names"]]]


def uncommitted() -> list[str] | None:
    status = ask("status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal")
    return None if status is None else some([row[3:] for row in status.split("\0") if row])


def other_refs(covered: list[str]) -> list[str]:
    beyond = set(git("rev-list", "--branches", "--glob=refs/stash*", "--stdin", lines=covered).split())
    rows = git("for-each-ref", "--format=%(objectname) %(refname:short)", "refs/heads", "refs/stash")
    pairs = (row.partition(" ") for row in rows.split("\n"))
    return some([name for commit, _, name in pairs if commit in beyond])


def main() -> None:
    if not (STORE / "HEAD").is_file():
        fail(ORDER["no_repository"])
    git("rev-parse", "--git-dir")
    commit = (ask("rev-parse", "--verify", "--quiet", ORDER["ref"] + "^{commit}") or "").strip()
    if not commit:
        fail(f"The workspace's repository has no commit at {ORDER['ref']}. Ask the agent to commit its work.")
    found = git("cat-file", "--batch-check=%(objecttype) %(objectname)", lines=ORDER["have"])
    known = [f"^{row.split()[1]}" for row in found.splitlines() if row.startswith("commit ")]
    summary = {
        "commit": commit,
        "uncommitted": uncommitted() if ORDER["status"] else None,
        "other_refs": other_refs([f"^{commit}", *known]),
    }
    if git("rev-list", "--max-count=1", commit, "--stdin", lines=known):
        # Whichever ref was asked for, the bundle names it HEAD.
        (STORE / "HEAD").write_text(f"{commit}\n")
        git("bundle", "create", "--quiet", str(WORK / "commits.bundle"), "HEAD", "--stdin", lines=known)
    (WORK / "summary.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main()

"""Clones a repository, with its history. Nothing of it is run here.

Reads /work/order.json. Leaves /work/workspace.tar, or /work/failure.json.
"""

import json
import subprocess
from typing import Any

from pinfold.daemon.areas.builds.guest.checkouts import TREE, WORK, check_out, fail, git, listed, too_large


def named_branch(url: str, ref: str) -> str | None:
    """Return the name of the remote branch that `ref` names, or None if it is not a branch."""
    name = ref.removeprefix("refs/heads/")
    lines = "".join(listed(WORK, "ls-remote", "--heads", url, f"refs/heads/{name}")).split("\n")
    return name if any(line.endswith(f"\trefs/heads/{name}") for line in lines) else None


def clone(order: dict[str, Any]) -> None:
    url, ref, commit = order["url"], order["ref"], order["commit"]
    print(f"Cloning {url} at {commit}", flush=True)
    branch = None if ref in ("HEAD", commit) else named_branch(url, ref)
    depth = [f"--depth={order['depth']}"] if order["depth"] else []
    options = ["--quiet", "--template=", "--no-checkout", *depth, *([f"--branch={branch}"] if branch else [])]
    if not git("clone", *options, url, str(TREE), folder=WORK):
        fail("fetch_failed", "The repository cannot be cloned. The run's log says why.")
    if ref == "HEAD":
        branch = "".join(listed(TREE, "branch", "--show-current")).removesuffix("\n")
    if depth or not listed(TREE, "rev-parse", "--verify", "--quiet", commit + "^{commit}"):
        fetch = ("fetch", "--quiet", "--no-recurse-submodules", "--no-auto-gc", *depth, "origin")
        # Older hosts give out only the tips of refs, by name.
        if not git(*fetch, commit):
            git(*fetch, ref)
    check_out(order, *(("-B", branch) if branch else ("--detach",)))


def main() -> None:
    order = json.loads((WORK / "order.json").read_text())
    clone(order)
    subprocess.run(["tar", "-cf", WORK / "workspace.tar", "."], cwd=TREE, check=True)
    if (WORK / "workspace.tar").stat().st_size > order["max_mb"] << 20:
        too_large(order, "With its history, the repository", "Ask for a smaller depth")


if __name__ == "__main__":
    main()

"""What the programs that fetch a repository share. A credential, if any, is in git's environment only."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

WORK = Path("/work")
TREE = WORK / "tree"
#: What a file costs in a tar however small it is, so that a million empty ones count too.
ENTRY_BYTES = 512


def fail(code: str, detail: str) -> NoReturn:
    (WORK / "failure.json").write_text(json.dumps({"code": code, "detail": detail}))
    sys.exit(1)


def too_large(
    order: dict[str, Any], what: str = "The source", advice: str = "Leave large files out"
) -> NoReturn:
    fail(
        "source_too_large",
        f"{what} holds more than {order['max_mb']} MB. {advice}, "
        "or ask the operator to raise [builds] max_source_mb.",
    )


def git(*arguments: str, folder: Path = TREE) -> bool:
    return subprocess.run(["git", *arguments], cwd=folder, check=False).returncode == 0


def check_size(order: dict[str, Any]) -> None:
    """Refuse a commit that is too large. Call this before the checkout: a few kilobytes can name a billion files."""
    left = order["max_mb"] << 20
    with subprocess.Popen(
        ["git", "ls-tree", "-rtl", order["commit"]], cwd=TREE, stdout=subprocess.PIPE
    ) as tree:
        for line in tree.stdout or ():
            size = line.split(maxsplit=4)[3]
            left -= ENTRY_BYTES + (int(size) if size.isdigit() else 0)
            if left < 0:
                tree.kill()
                too_large(order)


def listed(folder: Path, *arguments: str) -> list[str]:
    found = subprocess.run(["git", *arguments], cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    return [os.fsdecode(item) for item in found.split(b"\0") if item]


def add_submodules(folder: Path, spellings: dict[str, str]) -> bool:
    """Check out submodules one level at a time, since git finds a credential only under its bound spelling."""
    if not git("submodule", "init", folder=folder):
        return False
    for item in listed(folder, "config", "--local", "-z", "--get-regexp", r"^submodule\..*\.url$"):
        key, _, url = item.partition("\n")
        if bound := spellings.get(url.lower().rstrip("/").removesuffix(".git")):
            git("config", key, bound, folder=folder)
    update = ("submodule", "update", "--checkout")
    if not (
        git(*update, "--depth=1", folder=folder)
        or git(*update, "--force", "--no-recommend-shallow", folder=folder)
    ):
        return False
    inner = listed(folder, "submodule", "--quiet", "foreach", r'printf "%s\0" "$sm_path"')
    return all(add_submodules(folder / path, spellings) for path in inner)


def check_out(order: dict[str, Any], *how: str) -> None:
    commit = order["commit"]
    if not git("cat-file", "-e", commit + "^{commit}"):
        fail("fetch_failed", f"The host did not give commit {commit}. Check that it is still on a branch.")
    check_size(order)
    if not git("checkout", "--quiet", *how, commit):
        fail("fetch_failed", f"Commit {commit} cannot be checked out.")
    if order["submodules"] and not add_submodules(TREE, order["spellings"]):
        advice = "Each needs an HTTP(S) URL on a listed host."
        if unusable := ", ".join(order["unusable"][:3]):
            advice += (
                f" The credential for {unusable} cannot be used; the daemon's log tells the operator why."
            )
        fail("fetch_failed", f"A submodule cannot be fetched. {advice}")

"""Turns a commit, or an uploaded tar, into a build context. Nothing of the source is run here.

Reads /work/order.json. Leaves /work/context.tar and /work/Dockerfile, or /work/failure.json.
A credential, if any, is in git's environment only, and `.git` is never part of the context.
"""

import json
import os
import shutil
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


def too_large(order: dict[str, Any]) -> NoReturn:
    fail(
        "source_too_large",
        f"The source holds more than {order['max_mb']} MB. Leave large files out, "
        "or ask the operator to raise [builds] max_source_mb.",
    )


def git(*arguments: str) -> bool:
    return subprocess.run(["git", *arguments], cwd=TREE, check=False).returncode == 0


def check_size(order: dict[str, Any]) -> None:
    """Before the checkout: a few kilobytes of trees can name a billion files."""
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


def clone(order: dict[str, Any]) -> None:
    commit = order["commit"]
    print(f"Fetching {commit} from {order['url']}", flush=True)
    git("init", "--quiet", "--template=", f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}")
    git("remote", "add", "origin", order["url"])
    fetch = ("fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--no-auto-gc")
    if not git(*fetch, "--depth=1", "origin", commit):
        # Older hosts give out only the tips of refs, and a host of plain files has no shallow fetch.
        print("The host did not give that commit alone; fetching its branches and tags", flush=True)
        git(*fetch, "origin", "+refs/heads/*:refs/remotes/origin/*", "+refs/tags/*:refs/tags/*")
    if not git("cat-file", "-e", commit + "^{commit}"):
        fail("fetch_failed", f"The host did not give commit {commit}. Check that it is still on a branch.")
    check_size(order)
    if not git("checkout", "--quiet", "--detach", commit):
        fail("fetch_failed", f"Commit {commit} cannot be checked out.")
    if order["submodules"]:
        update = ("submodule", "update", "--init", "--recursive", "--checkout")
        if not (git(*update, "--depth=1") or git(*update, "--force", "--no-recommend-shallow")):
            fail("fetch_failed", "A submodule cannot be fetched. Each needs an HTTP(S) URL on a listed host.")


def unpack() -> None:
    if subprocess.run(["tar", "-xf", WORK / "source.tar", "--no-same-owner"], cwd=TREE).returncode:
        fail("invalid_source", "The uploaded folder is not a readable tar or tar.gz. Pack it again.")


def prune_and_measure(order: dict[str, Any]) -> None:
    left = order["max_mb"] << 20
    for parent, folders, files in os.walk(TREE):
        if ".git" in folders and not os.path.islink(f"{parent}/.git"):
            folders.remove(".git")
            shutil.rmtree(f"{parent}/.git")
        elif ".git" in files:
            files.remove(".git")
            os.unlink(f"{parent}/.git")
        left -= sum(ENTRY_BYTES + os.lstat(f"{parent}/{name}").st_size for name in files)
        if left < 0:
            too_large(order)


def inside(path: Path, what: str) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(TREE):
        shown = str(path.relative_to(TREE))
        fail("path_leaves_source", f"The {what} {shown!r} is a link out of the source. Keep it inside.")
    return real


def main() -> None:
    order = json.loads((WORK / "order.json").read_text())
    TREE.mkdir()
    if order["commit"]:
        clone(order)
    else:
        unpack()
    prune_and_measure(order)
    context = inside(TREE / order["context"], "context")
    if not context.is_dir():
        fail("context_not_found", f"The source has no folder {order['context']!r}. Check the context's path.")
    usual = [os.path.join(order["context"], name) for name in ("Dockerfile", "Containerfile")]
    names = [order["dockerfile"]] if order["dockerfile"] else usual
    dockerfile = next((path for name in names if (path := inside(TREE / name, "Dockerfile")).is_file()), None)
    if dockerfile is None:
        missing = os.path.normpath(names[0])
        fail(
            "dockerfile_not_found", f"The source has no file {missing!r}. Add it, or name another Dockerfile."
        )
    shutil.copyfile(dockerfile, WORK / "Dockerfile")
    # The Dockerfile is built from another folder, where buildah would not find its own ignore file.
    if (ignore := inside(Path(f"{dockerfile}.dockerignore"), "ignore file")).is_file():
        rules = ignore.read_bytes()
        (context / ".containerignore").unlink(missing_ok=True)
        (context / ".containerignore").write_bytes(rules)
    subprocess.run(["tar", "-cf", WORK / "context.tar", "--sort=name", "."], cwd=context, check=True)


if __name__ == "__main__":
    main()

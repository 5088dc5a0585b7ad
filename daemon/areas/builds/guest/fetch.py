"""Turns a commit, or an uploaded tar, into a build context. Nothing of the source is run here.

Reads /work/order.json. Leaves /work/context.tar, /work/Dockerfile and /work/buildah-version, or
/work/failure.json. A credential, if any, is in git's environment only, and `.git` is never in the context.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from pinfold.daemon.areas.builds.guest.checkouts import (
    ENTRY_BYTES,
    TREE,
    WORK,
    check_out,
    fail,
    git,
    too_large,
)
from pinfold.isolation.files import contexts
from pinfold.protocols.builds.dockerignore import Rules
from pinfold.protocols.decoding import Unreadable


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
    check_out(order, "--detach")


def unpack() -> None:
    if subprocess.run(["tar", "-xf", WORK / "source.tar", "--no-same-owner"], cwd=TREE).returncode:
        fail("invalid_source", "The uploaded folder is not a readable tar or tar.gz. Pack it again.")


def drop_git() -> None:
    for parent, folders, files in os.walk(TREE):
        if ".git" in folders and not os.path.islink(f"{parent}/.git"):
            folders.remove(".git")
            shutil.rmtree(f"{parent}/.git")
        elif ".git" in files:
            os.unlink(f"{parent}/.git")


def inside(path: Path, what: str) -> Path:
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(TREE):
        shown = str(path.relative_to(TREE))
        fail("path_leaves_source", f"The {what} {shown!r} is a link out of the source. Keep it inside.")
    return real


def read_rules(file: Path | None) -> Rules:
    if file is None:
        return Rules()
    name = str(file.relative_to(TREE))
    try:
        return contexts.read_rules(inside(file, "ignore file"))
    except Unreadable as error:
        fail("invalid_source", f"{name} {error}.")
    except OSError:
        fail("invalid_source", f"{name} is a link to no file. Mend it, or remove it.")


def pack(order: dict[str, Any], context: Path, rules: Rules) -> None:
    left, names = order["max_mb"] << 20, [b"."]
    for path in contexts.paths(context, rules):
        left -= ENTRY_BYTES + (0 if (context / path).is_dir() else (context / path).lstat().st_size)
        if left < 0:
            too_large(order)
        names.append(os.fsencode(f"./{path}"))
    tar = ("tar", "-cf", f"{WORK}/context.tar", "--no-recursion", "--null", "--files-from=-")
    subprocess.run(tar, input=b"\0".join(names), cwd=context, check=True)


def main() -> None:
    order = json.loads((WORK / "order.json").read_text())
    TREE.mkdir()
    with (WORK / "buildah-version").open("wb") as version:
        asking = subprocess.Popen(["buildah", "--version"], stdout=version)
    if order["commit"]:
        clone(order)
    else:
        unpack()
    drop_git()
    context = inside(TREE / order["context"], "context")
    if not context.is_dir():
        fail("context_not_found", f"The source has no folder {order['context']!r}. Check the context's path.")
    usual = [os.path.join(order["context"], name) for name in contexts.DOCKERFILES]
    names = [order["dockerfile"]] if order["dockerfile"] else usual
    dockerfile = next((TREE / name for name in names if inside(TREE / name, "Dockerfile").is_file()), None)
    if dockerfile is None:
        missing = os.path.normpath(names[0])
        fail(
            "dockerfile_not_found", f"The source has no file {missing!r}. Add it, or name another Dockerfile."
        )
    shutil.copyfile(dockerfile, WORK / "Dockerfile")
    pack(order, context, read_rules(contexts.ignore_file(context, dockerfile)))
    asking.wait()


if __name__ == "__main__":
    main()

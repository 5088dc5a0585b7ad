"""Turns a commit, or an uploaded tar, into a build context. Nothing of the source is run here.

Reads /work/order.json. Leaves /work/context.tar, /work/Dockerfile and /work/buildah-version, or
/work/failure.json. A credential, if any, is in git's environment only, and `.git` is never in the context.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from pinfold.isolation.files import contexts
from pinfold.protocols.builds.dockerignore import Rules
from pinfold.protocols.decoding import Unreadable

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


def git(*arguments: str, folder: Path = TREE) -> bool:
    return subprocess.run(["git", *arguments], cwd=folder, check=False).returncode == 0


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


def listed(folder: Path, *arguments: str) -> list[str]:
    found = subprocess.run(["git", *arguments], cwd=folder, stdout=subprocess.PIPE, check=False).stdout
    return [os.fsdecode(item) for item in found.split(b"\0") if item]


def add_submodules(folder: Path, spellings: dict[str, str]) -> bool:
    """One level at a time, since git finds a credential only under the spelling that it is bound to."""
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
    if order["submodules"] and not add_submodules(TREE, order["spellings"]):
        advice = "Each needs an HTTP(S) URL on a listed host."
        if unusable := ", ".join(order["unusable"][:3]):
            advice += (
                f" The credential for {unusable} cannot be used; the daemon's log tells the operator why."
            )
        fail("fetch_failed", f"A submodule cannot be fetched. {advice}")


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

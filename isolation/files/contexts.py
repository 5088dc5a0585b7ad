"""A folder seen as a build's context. Blocking, and shared by the command line and the fetch's guest."""

import os
from collections.abc import Iterator
from pathlib import Path

from pinfold.protocols.builds.dockerignore import MAX_FILE_BYTES, Rules

DOCKERFILES = ("Dockerfile", "Containerfile")


def ignore_file(context: Path, dockerfile: Path) -> Path | None:
    """Return the ignore file that applies, if any. A Dockerfile may have its own."""
    names = (".dockerignore", ".containerignore")
    places = (*(Path(f"{dockerfile}{name}") for name in names), *(context / name for name in names[::-1]))
    return next((path for path in places if path.is_symlink() or path.is_file()), None)


def read_rules(file: Path) -> Rules:
    with file.open("rb") as content:
        return Rules(content.read(MAX_FILE_BYTES + 1))


def paths(context: Path, rules: Rules) -> Iterator[str]:
    """Yield each path that is not ignored, in name order, a folder before its content. No link is followed."""
    # Each path comes with the ignored folders above it, which are given only if something in them is.
    stack: list[tuple[str, os.DirEntry[str], list[str]]] = []

    def enter(prefix: str, unsent: list[str]) -> None:
        found = sorted(os.scandir(context / prefix), key=lambda entry: entry.name, reverse=True)
        stack.extend((prefix + entry.name, entry, unsent) for entry in found if entry.name != ".git")

    enter("", [])
    given: set[str] = set()
    while stack:
        path, entry, unsent = stack.pop()
        is_folder = entry.is_dir(follow_symlinks=False)
        if rules.ignores(path):
            if is_folder and rules.may_keep_some_of(path):
                enter(f"{path}/", [*unsent, path])
        elif is_folder or entry.is_symlink() or entry.is_file():
            yield from (folder for folder in unsent if folder not in given)
            given.update(unsent)
            yield path
            if is_folder:
                enter(f"{path}/", [])

"""Building a folder of the user's own."""

import os
import tarfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinfold.cli.images import building
from pinfold.cli.packing import packed
from pinfold.client import Client
from pinfold.isolation.files import contexts
from pinfold.protocols.api.builds import Build
from pinfold.protocols.builds.dockerignore import Rules
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import Unreadable


@dataclass(frozen=True, slots=True)
class Folder:
    root: Path
    rules: Rules
    #: The Dockerfile and the ignore file, which the daemon needs even if they are ignored.
    recipe_files: tuple[Path, ...]

    def fill(self, archive: tarfile.TarFile) -> None:
        for path in (".", *contexts.paths(self.root, self.rules)):
            if self.root / path not in self.recipe_files:
                archive.add(self.root / path, f"./{path}", recursive=False)
        archive.dereference = True
        for file in self.recipe_files:
            archive.add(file, f"./{file.relative_to(self.root)}")


def read(folder: Path, dockerfile: str | None) -> Folder:
    root = folder.resolve()
    places = [
        Path(os.path.normpath(root / name)) for name in ([dockerfile] if dockerfile else contexts.DOCKERFILES)
    ]
    if not (found := next((path for path in places if path.is_file()), None)):
        if dockerfile:
            raise invalid(
                "--dockerfile", f"{folder} has no {dockerfile}; give a path relative to that folder"
            )
        raise invalid("DIR", f"{folder} has no Dockerfile; name the folder that holds it")
    ignore_file = contexts.ignore_file(root, found)
    files = (found, ignore_file) if ignore_file else (found,)
    for file in files:
        # A link in someone else's folder must not make the user upload a file from outside it.
        if not (file.is_relative_to(root) and file.resolve().is_relative_to(root)):
            raise invalid("DIR", f"{file} leads out of {folder}; copy the file in")
    try:
        return Folder(root, contexts.read_rules(ignore_file) if ignore_file else Rules(), files)
    except Unreadable as error:
        raise Problem(422, "invalid_source", f"{ignore_file} {error}.") from None


def build(client: Client, folder: Folder, request: dict[str, Any]) -> Build:
    """Upload a folder, build it, and follow the build to its end."""
    with packed(folder.fill) as archive:
        upload = client.blobs.upload(archive).blob
    try:
        made = client.builds.submit(request | {"folder": upload})
    finally:
        with suppress(Problem):
            client.blobs.delete(upload)  # The build keeps it for as long as it needs it.
    try:
        return building.follow(client, made)
    except KeyboardInterrupt:
        client.builds.cancel(made.id)
        raise

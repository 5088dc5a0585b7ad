"""Files on their way out of a folder: one file, a tar, fingerprints, a patch or a layer. Everything here blocks."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO

from pinfold.isolation.files import projects, safe_paths, trees
from pinfold.isolation.files.layers import write_layer
from pinfold.isolation.files.trees import Tree, TreeLimits
from pinfold.protocols.worker.specs import Export, FileContent, Fingerprints, Layer, Patch, StoredBlob, Tar
from pinfold.protocols.workspace.privacy import is_rules


def write_export(
    folder: Path,
    export: Export,
    out: IO[bytes],
    max_bytes: int,
    open_source: Callable[[bytes | StoredBlob], IO[bytes]],
    temporary: Path,
) -> None:
    """Write an export. Raises BadTree, UnsafePath or FileNotFoundError. A patch's base goes beneath `temporary`."""
    match export:
        case FileContent(path):
            with safe_paths.open_file(folder, path, max_bytes) as file:
                size = min(os.fstat(file.fileno()).st_size, max_bytes)
                shutil.copyfileobj(trees.FixedSizeReader(file, size), out, trees.CHUNK)
        case Tar(path, only):
            # From a descriptor, so that no link is followed on the way to `path` either.
            with safe_paths.open_folder(folder, path) as top:
                tree = Tree(Path(f"/proc/self/fd/{top}/."))
                trees.write_tar(tree.walk() if only is None else tree.pick(only), out, TreeLimits(max_bytes))
        case Fingerprints(include, ignore_files):
            ignored = projects.ignored(tree := Tree(folder))

            def skip(path: str, is_folder: bool) -> bool:
                return not (ignore_files and not is_folder and is_rules(path)) and ignored(path, is_folder)

            prints = projects.listing(projects.entries(tree, skip, include), TreeLimits(max_bytes))
            out.write(json.dumps(projects.portable(prints)).encode())
        case Layer():
            write_layer(folder, out, max_bytes)
        case Patch(base):
            with tempfile.TemporaryDirectory(prefix="base-", dir=temporary) as old:
                if base is not None:
                    with open_source(base) as archive:
                        trees.unpack(archive, Path(old), owner=None, max_bytes=max_bytes)
                projects.write_patch(Tree(Path(old)), Tree(folder), out, max_bytes)

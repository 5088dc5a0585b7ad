"""Unpacked layers. Everything here blocks, and nothing knows of tenants.

    cache/layers/HEX         an unpacked layer, named by its diff id so that every compression shares it
    cache/layers/HEX.json    what the blob HEX was seen to unpack to. Without one, a folder is an orphan

Work in progress has a name that starts with a dot, so an interrupted step leaves nothing usable.
"""

import ctypes
import json
import os
import secrets
import time
from collections.abc import Sequence, Set
from pathlib import Path

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.layers import OPAQUE
from pinfold.isolation.images.layer import Unpacked
from pinfold.isolation.linux.image import Stamp, stamp_of
from pinfold.protocols.worker.errors import BadImage
from pinfold.protocols.worker.facts import TreeSize

#: By now the kernel has written a layer back by itself, so syncing it costs little.
SETTLED_SECONDS = 60

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class LayerCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._boot = _BOOT_ID.read_text().strip()
        #: Each layer as this worker first saw it. By diff id.
        self.stamps: dict[str, Stamp | None] = {}

    def _hidden(self) -> Path:
        return self.folder / f".{secrets.token_hex(8)}"

    def layer(self, diff_id: str) -> Path:
        return self.folder / diff_id.removeprefix("sha256:")

    def _record(self, digest: str) -> tuple[Unpacked, str | None] | None:
        try:
            diff_id, size, files, boot = json.loads(self.layer(digest).with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return Unpacked(diff_id, TreeSize(size, files)), boot

    def _write_record(self, digest: str, unpacked: Unpacked, boot: str | None) -> None:
        record = [unpacked.diff_id, unpacked.size.bytes, unpacked.size.files, boot]
        (draft := self._hidden()).write_text(json.dumps(record))
        draft.rename(self.layer(digest).with_suffix(".json"))

    def unpacked(self, digest: str) -> Unpacked | None:
        """What the blob unpacks to, if that folder is here and whole."""
        if not (found := self._record(digest)) or not (own := self._record(found[0].diff_id)):
            return None
        unpacked, boot = own
        # A power cut may have emptied the files of a folder that an earlier boot never synced.
        if boot not in (None, self._boot) or not (stamp := stamp_of(self.layer(unpacked.diff_id))):
            return None
        return unpacked if self.stamps.setdefault(unpacked.diff_id, stamp) == stamp else None

    def new_folder(self) -> Path:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder := self._hidden()).mkdir(mode=0o700)
        return folder

    def keep_layer(self, digest: str, folder: Path, unpacked: Unpacked) -> None:
        """Move an unpacked `folder` into the cache, unless that has the layer already. Make one call at a time."""
        if not self.unpacked(unpacked.diff_id):
            self.layer(unpacked.diff_id).with_suffix(".json").unlink(missing_ok=True)
            safe_paths.remove(self.layer(unpacked.diff_id))
            folder.rename(self.layer(unpacked.diff_id))
            self.stamps[unpacked.diff_id] = stamp_of(self.layer(unpacked.diff_id))
            self._write_record(unpacked.diff_id, unpacked, self._boot)
        if digest != unpacked.diff_id:
            self._write_record(digest, unpacked, None)

    def stack(self, digests: Sequence[str], diff_ids: Sequence[str]) -> tuple[Path, ...]:
        """The folders to mount, lowest first, for layers that are all unpacked."""
        layers: list[Path] = []
        for digest, diff_id in zip(digests, diff_ids, strict=True):
            unpacked = self.unpacked(digest)
            if unpacked is None or unpacked.diff_id != diff_id:
                raise BadImage(f"layer {digest} is not the one that the image's config names")
            folder = self.layer(diff_id)
            # overlayfs ignores the mark on a layer's root, and refuses to stack one folder twice.
            below = [] if OPAQUE in os.listxattr(folder) else layers
            layers = [*(lower for lower in below if lower != folder), folder]
        return tuple(layers)

    def sync(self, age: float = SETTLED_SECONDS) -> None:
        """Sync the layers that this boot unpacked, so that the next may trust them."""
        fresh = [
            found[0]
            for record in self.folder.glob("*.json")
            if (found := self._record(record.stem))
            and found[1] == self._boot
            and record.stat().st_mtime <= time.time() - age
        ]
        if fresh:
            with safe_paths.open_folder(self.folder) as fd:
                if ctypes.CDLL(None).syncfs(fd) != 0:
                    return
        for unpacked in fresh:
            self._write_record(unpacked.diff_id, unpacked, None)

    def held(self) -> dict[str, tuple[Unpacked, float]]:
        """What each blob was unpacked to, and about when, by its digest."""
        return {
            f"sha256:{record.stem}": (found[0], record.stat().st_mtime)
            for record in self.folder.glob("*.json")
            if (found := self._record(record.stem))
        }

    def orphans(self) -> list[Path]:
        """List the unfinished files. Only at the worker's start are they all known to be abandoned."""
        return list(self.folder.glob(".*"))

    def move_to_trash(self, wanted: Set[str]) -> list[Path]:
        """Hide all that the `wanted` blobs do not need. Deleting is slow, so the caller does that later."""
        needed = {*wanted, *(found[0].diff_id for digest in wanted if (found := self._record(digest)))}
        self.stamps = {diff_id: stamp for diff_id, stamp in self.stamps.copy().items() if diff_id in needed}
        unwanted = [path for path in self.folder.glob("[!.]*") if f"sha256:{path.stem}" not in needed]
        return [path.rename(self._hidden()) for path in unwanted]

"""What lets the next worker find a sandbox's files, if this one dies: `scratch/sandboxes/NAME.json`."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Record(NamedTuple):
    path: Path
    sandbox_id: str
    #: The host's path of each scratch mount, by the guest's.
    folders: dict[str, Path]


def write_record(sandboxes: Path, name: str, sandbox_id: str, folders: Mapping[str, str]) -> Path:
    path = sandboxes / f"{name}.json"
    names = {mount: os.path.basename(folder) for mount, folder in folders.items()}
    path.write_text(json.dumps({"id": sandbox_id, "folders": names}))
    return path


def read_records(sandboxes: Path) -> Iterator[Record]:
    for path in sandboxes.glob("*.json"):
        # A record that a crash cut short is swept away, with its folders.
        with suppress(ValueError):
            stored = json.loads(path.read_bytes())
            yield Record(path, stored["id"], {at: sandboxes / name for at, name in stored["folders"].items()})

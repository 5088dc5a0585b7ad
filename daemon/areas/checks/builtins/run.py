"""A builtin's side of the run protocol."""

import importlib
import io
import json
from pathlib import Path
from typing import Any, TextIO

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "lzma"}


def input_path(group: str, key: str) -> str:
    """Where the manifest puts the artifact or reference named `key`."""
    entries = json.loads(Path("/input/manifest.json").read_bytes())[group]
    return next(str(entry["path"]) for entry in entries if entry.get("role", entry.get("key")) == key)


def open_text(path: str, errors: str = "strict") -> TextIO:
    """Open a file as people save it: compressed or not, in UTF-8, UTF-16 or UTF-32, with any line ending."""
    with open(path, "rb") as file:
        magic = file.read(8)
    module = next((name for mark, name in _COMPRESSIONS.items() if magic.startswith(mark)), "io")
    stream = importlib.import_module(module).open(path, "rb")
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors)


def write_result(result: dict[str, Any]) -> None:
    Path("/output/result.json").write_text(json.dumps(result))

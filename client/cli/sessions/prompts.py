"""Prompts that are given as files."""

import sys
from pathlib import Path

from pinfold.protocols.problems import invalid
from pinfold.protocols.text import Unreadable, decode_text

#: Even with every character escaped, this fits the limit on a body.
MAX_BYTES = 2 * 1024 * 1024


def read_prompt(path: Path) -> str:
    """Read a whole file as one prompt. `-` is standard input."""
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    with open(sys.stdin.fileno(), "rb", closefd=False) if piped else path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise invalid(
            "--prompt-file", f"{name} is over {MAX_BYTES:,} bytes; put it in the workspace, and name it there"
        )
    try:
        text = decode_text(data)
    except Unreadable as fault:
        raise invalid("--prompt-file", f"{name} {fault}") from None
    if "\0" in text:
        raise invalid("--prompt-file", f"{name} is not plain text; save it as UTF-8")
    if not text.strip():
        raise invalid("--prompt-file", f"{name} is empty")
    return text.replace("\r\n", "\n").replace("\r", "\n").strip("\n")

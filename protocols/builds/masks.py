"""What a build's output must not show of its secrets."""

import base64
from collections.abc import Iterable

from pinfold.protocols.problems import invalid

#: The mask is shorter than anything that it replaces, so it can never contain a secret.
MASK = "***"
#: This is limited because all of the output is searched for each line.
MAX_SECRET_LINES = 2048


def masks(values: Iterable[bytes]) -> dict[str, str]:
    """Map each line of the secrets, and their base64, to the mask. A `Transcript` shows output line by line."""
    lines: set[str] = set()
    encoded: set[str] = set()
    for value in values:
        lines |= {line.strip().decode(errors="replace") for line in value.splitlines()}
        encoded.add(base64.b64encode(value).decode())
    if len(lines) > MAX_SECRET_LINES:
        raise invalid("secrets", f"have over {MAX_SECRET_LINES} lines together; give the build fewer")
    texts = lines | {text.rstrip("=") for text in encoded}
    # The longest first, since one may hold another.
    return {text: MASK for text in sorted(texts, key=len, reverse=True) if len(text) > len(MASK)}

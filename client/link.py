"""Where the daemon is, and the token for it."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pinfold.protocols import places
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text

PROBE_SECONDS = 2


class Unreachable(Problem):
    """No answer came. The request may or may not have been carried out."""

    def __init__(self, detail: str) -> None:
        super().__init__(503, "unreachable", detail)


@dataclass(frozen=True, slots=True)
class Link:
    #: `http://…`, `https://…` or `unix:PATH`.
    url: str
    token: str = field(repr=False)

    @property
    def socket_path(self) -> str | None:
        return self.url.removeprefix("unix:") if self.url.startswith("unix:") else None


def answers(address: Path | str) -> bool:
    """Whether anything listens on a Unix socket, or on HOST:PORT."""
    with (
        suppress(OSError),
        socket.socket(socket.AF_UNIX if isinstance(address, Path) else socket.AF_INET) as probe,
    ):
        probe.settimeout(PROBE_SECONDS)
        host, _, port = str(address).rpartition(":")
        probe.connect(str(address) if isinstance(address, Path) else (host, int(port)))
        return True
    return False


def read_token(state_dir: Path) -> str | None:
    with suppress(OSError, Unreadable):
        return decode_text((state_dir / places.ADMIN_TOKEN_NAME).read_bytes())
    return None


def _local() -> tuple[str, str | None] | None:
    own = places.default_state_dir(os.environ, os.geteuid())
    for path, state_dir in ((own / places.SOCKET_NAME, own), (places.SYSTEM_SOCKET, places.SYSTEM_STATE_DIR)):
        if answers(path):
            return f"unix:{path}", read_token(state_dir)
    # Anyone could be listening on a port, so it gets only a token that the user gave.
    return (f"http://{places.DEFAULT_ADDRESS}", None) if answers(places.DEFAULT_ADDRESS) else None


def find(url: str | None = None, token: str | None = None) -> Link | None:
    """Find the daemon from the arguments, else PINFOLD_URL and PINFOLD_TOKEN, else this host. None if there is none."""
    url = (url or os.environ.get("PINFOLD_URL", "")).strip()
    token = token or os.environ.get("PINFOLD_TOKEN")
    if not url:
        if (local := _local()) is None:
            return None
        url, token = local[0], token or local[1]
    if not url.startswith(("http://", "https://", "unix:")):
        raise Problem(
            400, "bad_url", f"The daemon's URL, {url!r}, must start with http://, https:// or unix:."
        )
    if not (token := (token or "").strip("\ufeff \t\r\n")):
        raise Problem(
            401,
            "missing_token",
            f"A token is needed for the daemon at {url}. Set PINFOLD_TOKEN: its operator makes one with "
            f"`pinfold token create`, and has the first in {places.ADMIN_TOKEN_NAME} in the state directory.",
        )
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise Problem(
            401, "bad_token", "The token holds a space or an odd character. Copy it again, on one line."
        )
    return Link(url, token)


def require(url: str | None = None, token: str | None = None) -> Link:
    if link := find(url, token):
        return link
    raise Unreachable(
        "No daemon answers here. Start one with `pinfold serve`, or set PINFOLD_URL and PINFOLD_TOKEN."
    )

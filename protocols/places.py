"""The daemon's default address and paths, on which the daemon and the client must agree."""

from collections.abc import Mapping
from pathlib import Path

DEFAULT_ADDRESS = "127.0.0.1:7420"
SOCKET_NAME = "pinfold.sock"
ADMIN_TOKEN_NAME = "admin.token"
SYSTEM_STATE_DIR = Path("/var/lib/pinfold")
SYSTEM_SOCKET = Path("/run/pinfold") / SOCKET_NAME


def default_state_dir(environment: Mapping[str, str], uid: int) -> Path:
    if uid == 0 and "XDG_STATE_HOME" not in environment:
        return SYSTEM_STATE_DIR
    return Path(environment.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "pinfold"

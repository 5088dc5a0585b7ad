"""The daemon's own log: one line of `key=value` pairs for each record, on stderr.

Values are quoted as JSON where they need it, so nobody's text can start a line or drive a terminal.
Pass fields as `extra={"fields": {...}}`. Tokens, keys, headers and request bodies are never logged.
"""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

_BARE = re.compile(r"[A-Za-z0-9_.:/@+-]+")
_PRIORITIES = {logging.DEBUG: 7, logging.INFO: 6, logging.WARNING: 4}


class _Lines(logging.Formatter):
    def __init__(self, journal: bool, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        time = f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        if self._as_json:
            return json.dumps({"time": time, **fields}, default=str)
        line = " ".join(f"{key}={_quoted(str(value))}" for key, value in fields.items() if value is not None)
        if self._journal:  # The journal records the time itself, and reads a priority from this prefix.
            return f"<{_PRIORITIES.get(record.levelno, 3)}>{line}"
        return f"time={time} {line}"


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


def configure(level: str, as_json: bool = False) -> None:
    status = os.fstat(sys.stderr.fileno())
    handler = logging.StreamHandler()
    handler.setFormatter(
        _Lines(os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}", as_json)
    )
    # Libraries stay at warning: httpx, for one, logs each URL, and a URL may hold a secret.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    # The MCP SDK quotes a server's replies. The gateway reports what goes wrong with a server itself.
    for name in ("mcp", "client"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    set_level(level)


def set_level(level: str) -> None:
    logging.getLogger("pinfold").setLevel(level.upper())

"""Parses the headers with which a registry asks for a token, or for a wait."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

MAX_CHALLENGE_LENGTH = 4096
MAX_RETRY_AFTER_SECONDS = 86400

_PARAMETER = re.compile(r'(?<![\w-])([\w-]+)\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,"]*))')


def parse_challenge(header: str) -> tuple[str, dict[str, str]]:
    """The scheme and parameters of a `WWW-Authenticate` header, with their names in lower case."""
    scheme, _, rest = header[:MAX_CHALLENGE_LENGTH].strip().partition(" ")
    parameters: dict[str, str] = {}
    for name, quoted, bare in _PARAMETER.findall(rest):
        parameters.setdefault(name.lower(), re.sub(r"\\(.)", r"\1", quoted) or bare)
    return scheme.lower(), parameters


def parse_retry_after(header: str, now: datetime) -> float | None:
    """Seconds to wait, from a number or a date."""
    try:
        if header.isdecimal():
            seconds: float = int(header)
        else:
            moment = parsedate_to_datetime(header)
            seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - now).total_seconds()
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0), MAX_RETRY_AFTER_SECONDS)

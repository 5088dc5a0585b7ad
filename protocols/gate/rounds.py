"""The checks that a base commit holds, and which of them a round runs."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pinfold.protocols.gate import javascript
from pinfold.protocols.problems import invalid
from pinfold.protocols.text import Unreadable

CHECKS_FOLDER = ".launchpad/checks"
MAX_TIMEOUT_SECONDS = 600
#: Linux passes no longer argument to a program.
MAX_COMMAND_BYTES = 128 * 1024 - 1
#: Each check is a run, and all of a gate's runs are queued at once.
MAX_CHECKS = 1000
#: The limit on a gate's `check.json` files together, whose content is held in memory until the gate ends.
MAX_MANIFEST_BYTES = 4 * 1024 * 1024

_MANIFEST = re.compile(r"\.launchpad/checks/round-(0|[1-9][0-9]{0,14})/check\.json")
_DECIMAL = re.compile(r"\s*\+?([0-9]++\.?[0-9]*+|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")


@dataclass(frozen=True, slots=True)
class Check:
    """One round's `check.json`."""

    round: int
    name: str
    command: str = ""
    #: Zero when the file allows no time at all.
    timeout_seconds: float = MAX_TIMEOUT_SECONDS
    #: The names that the report must hold, if the file lists any.
    expected: frozenset[str] | None = None
    #: Why the check cannot run.
    fault: str | None = None


def manifest_path(number: int) -> str:
    return f"{CHECKS_FOLDER}/round-{number}/check.json"


def harness_digest(files: Mapping[str, bytes]) -> str:
    """The digest of every file under the checks folder, given by repository path."""
    digest = hashlib.sha256()
    for path in sorted(files, key=javascript.order):
        for part in (path.encode(), b"\0", files[path], b"\0"):
            digest.update(part)
    return digest.hexdigest()


def _timeout(value: Any) -> float:
    if value is None:
        return MAX_TIMEOUT_SECONDS
    if isinstance(value, str) and _DECIMAL.fullmatch(value):
        value = float(value)
    # The platform's timer fires at once for what is not a positive number.
    return min(max(float(value), 0), MAX_TIMEOUT_SECONDS) if isinstance(value, float | bool) else 0


def read_check(number: int, data: bytes) -> Check:
    path, name = manifest_path(number), f"round-{number}"
    try:
        document = javascript.parse(data)
    except Unreadable as error:
        return Check(number, name, fault=f"{path} {error}")
    fields = document if isinstance(document, dict) else {}
    if fields.get("name") is not None:
        name = javascript.string(fields["name"])
    command, listed = fields.get("run"), fields.get("tests")
    if not isinstance(command, str):
        return Check(number, name, fault=f'{path} needs "run", a shell command')
    command = javascript.well_formed(command)
    if "\0" in command or len(command.encode()) > MAX_COMMAND_BYTES:
        return Check(number, name, fault=f'"run" in {path} has a NUL or is too long; put it in a script')
    expected = frozenset(map(javascript.string, listed)) if isinstance(listed, list) else None
    return Check(number, name, command, _timeout(fields.get("timeoutSeconds")), expected)


def round_numbers(files: Mapping[str, bytes]) -> list[int]:
    """Return the round numbers in order. A folder without `check.json` is not a round."""
    return sorted(int(found[1]) for path in files if (found := _MANIFEST.fullmatch(path)))


def select_checks(files: Mapping[str, bytes], current: int) -> list[Check]:
    """This round's check and every earlier one, by number."""
    manifests = {n: files[manifest_path(n)] for n in round_numbers(files) if n <= current}
    if len(manifests) > MAX_CHECKS:
        raise invalid("base_tar", f"has more than {MAX_CHECKS} rounds up to this one; merge some")
    if sum(map(len, manifests.values())) > MAX_MANIFEST_BYTES:
        raise invalid("base_tar", f"has over {MAX_MANIFEST_BYTES:,} bytes of check.json; list fewer tests")
    return [read_check(number, data) for number, data in manifests.items()]

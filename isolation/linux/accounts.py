"""An image's users and groups. Its files are hostile, and may be missing."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfold.isolation.files import safe_paths
from pinfold.isolation.files.ids import GUEST_IDS, NOBODY
from pinfold.protocols.limits import MB

#: A passwd or group file that is larger counts as empty.
MAX_FILE_BYTES = MB
MAX_GROUPS = 256
_MAX_ID_DIGITS = 10


@dataclass(frozen=True, slots=True)
class Account:
    user: int
    group: int
    other_groups: tuple[int, ...] = ()


def read_lines(layers: Sequence[Path], path: str) -> list[bytes]:
    """Read a file's lines from the highest layer that has it. Blocks."""
    for layer in reversed(layers):
        with suppress(FileNotFoundError):
            with suppress(safe_paths.UnsafePath):
                return safe_paths.read_file(layer, path, MAX_FILE_BYTES).splitlines()
            break
    return []


def _number(field: bytes) -> int | None:
    """Parse an id. As with the owners of a layer's files, an id that no sandbox has becomes nobody's."""
    if not field.isdigit() or len(field) > _MAX_ID_DIGITS:
        return None
    return int(field) if int(field) < GUEST_IDS else NOBODY


def _table(lines: Sequence[bytes]) -> list[list[bytes]]:
    rows = (line.strip().split(b":") for line in lines)
    return [row for row in rows if len(row) >= 4 and _number(row[2]) is not None]


def resolve(named: str, passwd: Sequence[bytes], group: Sequence[bytes]) -> Account | None:
    """Resolve `USER` as Docker does: `user` or `user:group`, each a name or an id. None for root or an unknown user."""
    user_name, _, group_name = named.encode().partition(b":")
    row = next((row for row in _table(passwd) if row[2 if user_name.isdigit() else 0] == user_name), None)
    if not (user := _number(row[2] if row else user_name)):
        return None
    groups = _table(group)
    if group_name:
        found = _number(next((row[2] for row in groups if row[0] == group_name), group_name))
        return Account(user, user if found is None else found)
    if row is None:
        return Account(user, 0)
    others = {_number(each[2]) or 0 for each in groups if row[0] in each[3].split(b",")}
    return Account(user, _number(row[3]) or 0, tuple(sorted(others)[:MAX_GROUPS]))


def of_image(named: str, layers: Sequence[Path]) -> Account | None:
    """Resolve an image's `USER` against its own passwd and group files. Blocks."""
    return (
        resolve(named, read_lines(layers, "etc/passwd"), read_lines(layers, "etc/group")) if named else None
    )


@dataclass(frozen=True, slots=True)
class Login:
    account: Account
    name: str
    home: str


def login(named: str, passwd: Sequence[bytes], group: Sequence[bytes]) -> Login | None:
    """As `resolve`, but root is a user too. None for a name that the tables lack."""
    name = named.partition(":")[0]
    row = next((row for row in _table(passwd) if row[2 if name.isdigit() else 0] == name.encode()), None)
    account, group_name = resolve(named, passwd, group), named.partition(":")[2].encode()
    if not (account or row or name in ("root", "0")):
        return None
    if group_name:
        number = _number(next((each[2] for each in _table(group) if each[0] == group_name), group_name))
        if number is None:
            return None
        account = Account(account.user if account else 0, number)
    found = [field.decode(errors="replace").replace("\0", "") for field in row or ()]
    home = found[5] if len(found) > 5 and found[5].startswith("/") else "/"
    return Login(account or Account(0, 0), found[0] if found else name, home)


def with_home(name: str, passwd: list[bytes], group: list[bytes]) -> tuple[list[bytes], list[bytes]]:
    """Return passwd and group with this user's home in `/home`. A new user gets the first free id from 1000."""
    if known := login(name, passwd, group):
        ids = known.account.user, known.account.group
    else:
        taken = {row[2] for row in (*_table(passwd), *_table(group))}
        number = next(number for number in itertools.count(1000) if b"%d" % number not in taken)
        ids, group = (number, number), [*group, f"{name}:x:{number}:".encode()]
    others = [line for line in passwd if not line.startswith(f"{name}:".encode())]
    return [*others, f"{name}:x:{ids[0]}:{ids[1]}::/home/{name}:/bin/bash".encode()], group

"""The rules that keep a user's folder and a sandbox's workspace alike.

A listing maps each path to a fingerprint, `MODE:SHA256`. The base is what both sides last agreed on. A side
that alone differs from it is copied to the other. Where both do, the user's wins.
"""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

from pinfold.protocols.workspace.patches import LINK

Listing = Mapping[str, str]

#: Ends the name under which the agent's side of a conflict is kept. Such files are never mirrored.
CONFLICT_SUFFIX = ".pinfold-conflict"


def is_git(name: str) -> bool:
    """Whether some filesystem would take `name` for `.git`: by case, unseen marks, or a short name."""
    if not name.isascii():
        name = "".join(c for c in name if unicodedata.category(c) != "Cf")
    return name.lower().partition(":")[0].rstrip(". ") in (".git", "git~1")


def refusal(path: str, fingerprint: str | None) -> str | None:
    """Say why the agent's version of `path` may not reach the user's folder. A deleted file has no `fingerprint`."""
    names = path.split("/")
    if any(name in ("", ".", "..") for name in names) or "\0" in path:
        return "its path leaves the folder"
    if any(is_git(part) for name in names for part in name.split("\\")):
        return "it is inside .git"
    if fingerprint and fingerprint.startswith(LINK):
        # Other programs would follow it, even though we do not.
        return "it is a link"
    return None


@dataclass(slots=True)
class Plan:
    #: Paths to copy to the sandbox, and to the user. One that the source lacks is deleted.
    push: list[str] = field(default_factory=list)
    pull: list[str] = field(default_factory=list)
    #: Changed on both sides. Each is in `push` too.
    conflicts: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)


def plan(base: Listing, local: Listing, remote: Listing) -> Plan:
    steps = Plan()
    for path in sorted(base.keys() | local.keys() | remote.keys()):
        was, ours, theirs = base.get(path), local.get(path), remote.get(path)
        if ours == theirs:
            continue
        if ours != was:
            steps.push.append(path)
            if theirs != was:
                steps.conflicts.append(path)
        elif why := refusal(path, theirs):
            steps.refused[path] = why
        else:
            steps.pull.append(path)
    return steps

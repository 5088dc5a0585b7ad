"""Tracks the paths that a mirror never copies: every path that has been ignored, at any time.

An agent can edit `.gitignore`. If only today's rules counted, it could get the user's `.env`, and put what it
had made while that was ignored into the user's folder.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from pinfold.protocols.workspace.ignores import Ignores

#: The text of each `.gitignore` that one side had at one moment, by its path.
Rules = Mapping[str, str]


def is_rules(path: str) -> bool:
    return path.rpartition("/")[2] == ".gitignore"


def _trail(path: str) -> list[str]:
    return list(itertools.accumulate(path.split("/"), "{}/{}".format))


def named_by(rules: Rules, paths: Iterable[str]) -> set[str]:
    """Return the files that are ignored, themselves or through a folder above them."""
    ignored = cache(Ignores(lambda path: rules.get(path, "")))
    return {path for path in sorted(paths) if any(ignored(step, step != path) for step in _trail(path))}


@dataclass(slots=True)
class Privacy:
    #: Files and folders that were found ignored.
    paths: set[str] = field(default_factory=set)
    #: Every set of rules that was seen. Each set is applied alone, so that a later `!` undoes nothing.
    rules: list[Rules] = field(default_factory=list)

    def remember(self, rules: Rules) -> None:
        if (kept := {path: text for path, text in rules.items() if text}) and kept not in self.rules:
            self.rules.append(kept)

    def holds(self, path: str) -> bool:
        return not self.paths.isdisjoint(_trail(path))

    def among(self, paths: Iterable[str]) -> set[str]:
        """Return the paths that are private, whether or not they exist."""
        asked = set(paths)
        found = set(filter(self.holds, asked))
        for rules in self.rules:
            found |= named_by(rules, asked - found)
        return found

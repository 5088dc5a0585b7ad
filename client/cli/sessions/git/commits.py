"""Brings an agent's commits into the user's repository. Only a pack comes from the agent, and git checks it."""

import math
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from pinfold.cli.sessions.git.command import Git
from pinfold.cli.sessions.git.waiting import evidence_of
from pinfold.client import Client
from pinfold.protocols.api.repositories import (
    BUNDLE_FILE,
    MAX_KNOWN_COMMITS,
    SUMMARY_FILE,
    BundleSummary,
    NewBundle,
)
from pinfold.protocols.problems import Problem, invalid

#: How many of the commits reported as known come from the checked-out branch, however old it is.
OWN_COMMITS = 500
MAX_HEADER_LINE_BYTES = 4096
#: The index comes last, since git treats a pack as present once its index exists.
_PACK_FILES = (".pack", ".rev", ".idx")
#: The message written to the branch's reflog.
_REASON = "pinfold session fetch"
_UNSOUND = (
    "The branch was left alone, since git refuses the agent's commits. "
    "If this repository lacks those that they build on, fetch them first."
)


@dataclass(frozen=True, slots=True)
class Arrival:
    summary: BundleSummary
    #: Where the branch is now, if it exists.
    previous: str | None
    #: Whether moving the branch would take commits off it.
    drops_commits: bool


class Destination:
    """A branch of the repository that `folder` is in. Raises Problem if there is none, or the name is bad."""

    def __init__(self, folder: Path, branch: str) -> None:
        self._git = git = Git(folder)
        self.branch, self._ref = branch, f"refs/heads/{branch}"
        git.run("rev-parse", "--git-dir", failure=f"The commits need a repository, and {folder} is in none:")
        if branch.startswith("-") or branch == "HEAD" or git.ask("check-ref-format", self._ref) is None:
            raise invalid("--branch", f"git allows no branch named {branch!r}")

    def receive(
        self,
        client: Client,
        session_id: str,
        *,
        ref: str = "HEAD",
        status: bool = True,
        patience: float = math.inf,
    ) -> Arrival:
        """Fetch the session's commits into the repository's object store. No branch is changed yet."""
        self._check_free()
        request = NewBundle(ref=ref, have=self._known(), status=status)
        run = client.repositories.bundle(session_id, request)
        files = evidence_of(client, run, "bundle_failed", patience)
        try:
            summary = BundleSummary.model_validate_json(b"".join(client.runs.evidence(run.id, SUMMARY_FILE)))
        except ValidationError:
            raise Problem(422, "bundle_failed", "The agent's repository spoiled its own summary.") from None
        if BUNDLE_FILE in files:
            self._store(client.runs.evidence(run.id, BUNDLE_FILE), summary.commit)
        else:
            _check_whole(self._git, summary.commit)
        previous = self._git.commit(self._ref)
        drops = previous and self._git.ask("merge-base", "--is-ancestor", previous, summary.commit) is None
        return Arrival(summary, previous, bool(drops))

    def _check_free(self) -> None:
        if f"branch {self._ref}" in self._git.run("worktree", "list", "--porcelain").split("\n"):
            detail = f"{self.branch} is checked out, and its files would not follow. Name another branch."
            raise Problem(409, "branch_in_use", detail)

    def _known(self) -> list[str]:
        tips = [tip for name in ("HEAD", self._ref) if (tip := self._git.commit(name))]
        own = self._git.run("rev-list", f"--max-count={OWN_COMMITS}", *tips, "--") if tips else ""
        others = self._git.run("rev-list", f"--max-count={MAX_KNOWN_COMMITS}", "--branches", "--remotes")
        return list(dict.fromkeys([*tips, *own.split(), *others.split()]))[:MAX_KNOWN_COMMITS]

    def _store(self, bundle: Iterable[bytes], commit: str) -> None:
        """Store a bundle's objects. As in a push, they are quarantined until checked. `git fetch` checks no bundle."""
        objects = self._git.path("objects")
        with tempfile.TemporaryDirectory(prefix="tmp_objdir-", dir=objects) as name:
            apart = Path(name)
            (apart / "pack").mkdir()
            (apart / "info").mkdir()
            (apart / "info/alternates").write_text("..\n")
            git = Git(self._git.folder, self._git.env | {"GIT_OBJECT_DIRECTORY": name})
            with tempfile.TemporaryFile() as file:
                file.writelines(bundle)
                _seek_pack(file)
                git.run("index-pack", "--stdin", "--fix-thin", "--strict", stdin=file, failure=_UNSOUND)
            _check_whole(git, commit)
            for suffix in _PACK_FILES:
                for path in apart.glob(f"pack/pack-*{suffix}"):
                    path.replace(objects / "pack" / path.name)

    def news(self, arrival: Arrival) -> list[tuple[str, str]]:
        """Each commit that no branch has yet, with its subject, oldest first."""
        known = ["--branches", "--remotes", *(["HEAD"] if self._git.commit("HEAD") else [])]
        form = ("--reverse", "--format=%H %s", "--encoding=UTF-8")
        rows = self._git.run("rev-list", *form, arrival.summary.commit, "--not", *known, "--").split("\n")
        # `rev-list` puts a header line before each commit's line.
        return [(commit, subject) for commit, _, subject in (row.partition(" ") for row in rows[1::2])]

    def is_as_fetched(self) -> bool:
        """Whether a fetch was the last to move the branch, which then holds none of the user's commits."""
        last = self._git.ask("log", "-g", "-1", "--no-show-signature", "--format=%gs", self._ref, "--")
        return (last or "").startswith(_REASON)

    def move(self, arrival: Arrival, session_id: str, *, force: bool = False) -> None:
        if arrival.drops_commits and not force:
            detail = (
                f"{self.branch} has commits that the agent's work lacks, so it was left alone. "
                f"To replace it, use `pinfold session fetch {session_id} --branch {self.branch} --force`, "
                "or name another branch."
            )
            raise Problem(409, "branch_diverged", detail)
        self._check_free()
        reason = f"{_REASON} {session_id}"
        words = ("--no-deref", "--create-reflog", "-m", reason, self._ref, arrival.summary.commit)
        self._git.run("update-ref", *words, arrival.previous or "", failure=f"Cannot write {self.branch}:")


def _seek_pack(bundle: IO[bytes]) -> None:
    """Seek past the bundle's header, which ends with an empty line. The refs that it names are ignored."""
    bundle.seek(0)
    while bundle.readline(MAX_HEADER_LINE_BYTES) not in (b"\n", b""):
        pass
    os.lseek(bundle.fileno(), bundle.tell(), os.SEEK_SET)


def _check_whole(git: Git, commit: str) -> None:
    if git.commit(commit) != commit:
        raise Problem(422, "git_failed", f"{_UNSOUND}\n{commit} is not a commit here.")
    git.run("rev-list", "--objects", "--quiet", commit, "--not", "--all", "--", failure=_UNSOUND)

"""Keeps the user's folder and a session's workspace alike, by the rules in `protocols.workspace.mirroring`."""

import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pinfold.cli.sessions import ledger, opening
from pinfold.cli.sessions.folder import MAX_BYTES, Folder
from pinfold.cli.sessions.git.history import History
from pinfold.cli.sessions.opening import Terms
from pinfold.client import Client
from pinfold.isolation.files.trees import BadTree, Source, TreeLimits, members
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.workspace import ignores, mirroring
from pinfold.protocols.workspace.privacy import Privacy, is_rules

#: Paths in one request. Even the longest fit the limit on a body.
BATCH = 2000
#: Limits on the workspace's `.gitignore` files that one sync reads.
MAX_RULE_FILES = 1000
MAX_RULE_BYTES = 1024 * 1024


def _batches(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    return (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))


@contextmanager
def _in_folder() -> Iterator[None]:
    try:
        yield
    except BadTree as fault:
        raise invalid("workspace", str(fault), "bad_workspace") from None


def _first_bytes(content: Source, count: int) -> bytes:
    data = b""
    while len(data) < count and (chunk := content.read()):
        data += chunk
    return data


class Mirror:
    def __init__(
        self,
        client: Client,
        source: str | Session,
        root: Path,
        terms: Terms | None = None,
        history: History | None = None,
    ) -> None:
        """If `source` is an agent's name, open a session on a copy of the folder. If it is a session, join it."""
        if not root.is_dir():
            raise invalid("workspace", f"{root} is not a folder")
        self._client, self.root = client, root
        self._notes: list[str] = []
        self._said: set[str] = set()
        #: The workspace's `.gitignore` files, by fingerprint.
        self._texts: dict[str, str] = {}
        if isinstance(source, Session):
            self._entry = ledger.find(source.conversation or source.id, root)
            self._folder = Folder(root, self._entry.privacy)
            self.move_to(source)
            return
        privacy = Privacy()
        self._folder = Folder(root, privacy)
        with _in_folder(), tempfile.TemporaryFile() as tar:
            base = self._folder.listing()
            self._folder.pack(base, tar)
            if history:
                history.append_to(tar)
            tar.seek(0)
            self.session = new = opening.open_session(client, source, tar, terms or {})
        self._entry = ledger.Entry(new.id, root, new.agent, session=new.id, base=base, privacy=privacy)
        self._save()

    @property
    def _base(self) -> dict[str, str]:
        return self._entry.base

    @property
    def agreed(self) -> bool:
        """Whether the two sides are known to have been alike."""
        return bool(self._base)

    def move_to(self, session: Session) -> None:
        """Go on with another session of the conversation."""
        entry = self._entry
        if not any(entry.session in (s.id, s.resumed_from) for s in opening.lineage(self._client, session)):
            # This session's files do not descend from the last agreed state. Treating older files as the agent's
            # changes would undo the user's work.
            self._base.clear()
            self._notes.append(
                "This folder has not been mirrored with these files before. Where the two differ, yours is kept."
            )
        self.session, entry.session, entry.agent = session, session.id, session.agent

    def name(self, prompt: str) -> None:
        """Use the prompt as the conversation's title, unless it has one."""
        self._entry.title = self._entry.title or " ".join(prompt.split())

    def sync(self, *, push: bool = True) -> list[str]:
        """Sync the two sides, and return notes for the user. Without `push`, this also works on an ended session."""
        try:
            with _in_folder():
                self._exchange(push)
        finally:
            self._save()
        notes, self._notes = self._notes, []
        return notes

    def _save(self) -> None:
        try:
            ledger.save(self._entry)
        except Problem as problem:
            self._note_once(f"{problem.detail} Until then, a resumed session starts its mirror afresh.")

    def _exchange(self, push: bool) -> None:
        base, local = self._base, self._folder.listing()
        # Users put their keys into a file once it is ignored, even one that the agent made.
        if dropped := sorted(filter(self._folder.hides, base)):
            others = f", and neither are {len(dropped) - 1} more" if dropped[1:] else ""
            self._notes.append(f"{dropped[0]} is ignored now, so it is no longer mirrored{others}.")
            for path in dropped:
                del base[path]
        remote = self._remote({*base, *local})
        self._learn_rules(remote)
        private = self._folder.ignored_among({*local, *remote} - base.keys())
        if ours := private & local.keys():
            self._note_once(
                f"New files that git has ignored, such as {min(ours)}, were not copied to the agent. "
                "`git add` one to share it."
            )
        if theirs := [path for path in private & remote.keys() if not is_rules(path)]:
            self._note_once(
                f"New files that git ignores or has ignored, such as {min(theirs)}, were not copied to your "
                "folder. `pinfold session workspace` gives them."
            )
        local, remote = (
            {p: mark for p, mark in side.items() if p not in private} for side in (local, remote)
        )
        known = {*base, *local}
        plan = mirroring.plan(base, local, remote)
        for path in known:
            if local.get(path) == remote.get(path):
                self._agree(path, local.get(path))
        for path, why in plan.refused.items():
            self._note_once(f"{path} was not copied to your folder: {why}.")
        if any(map(is_rules, (*plan.pull, *plan.push))):
            self._save()  # The rules that are about to be replaced must outlive a crash.
        self._pull(plan, remote)
        if push:
            self._push(plan.push, local)

    def _learn_rules(self, remote: dict[str, str]) -> None:
        """Read and remember the workspace's ignore rules.

        They may never reach the user's folder: the user's version can win a conflict, or a rule file can ignore itself.
        """
        marks = {path: remote[path] for path in sorted(filter(is_rules, remote), key=len)[:MAX_RULE_FILES]}
        room = MAX_RULE_BYTES
        for path, _, content in self._fetch(
            [path for path, mark in marks.items() if mark not in self._texts]
        ):
            data = _first_bytes(content, room)[:room]
            self._texts[marks[path]] = ignores.text_of(data)
            room -= len(data)
        self._entry.privacy.remember({path: self._texts.get(mark, "") for path, mark in marks.items()})

    def _agree(self, path: str, fingerprint: str | None) -> None:
        if fingerprint is None:
            self._base.pop(path, None)
        else:
            self._base[path] = fingerprint

    def _note_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notes.append(text)

    def _remote(self, known: set[str]) -> dict[str, str]:
        sessions = self._client.sessions
        files = sessions.list_files(self.session.id, ignore_files=True).files
        # A file that the workspace's .gitignore now matches must not look deleted.
        for batch in _batches(sorted(known - files.keys())):
            files |= sessions.list_files(self.session.id, batch).files
        return {path: mark for path, mark in files.items() if path in known or not self._folder.hides(path)}

    def _pull(self, plan: mirroring.Plan, remote: dict[str, str]) -> None:
        for path in (path for path in plan.pull if path not in remote):
            with self._trying(path):
                if self._folder.remove(path, self._base[path]):
                    self._agree(path, None)
        conflicts = set(plan.conflicts)
        wanted = [p for p in (*plan.pull, *conflicts) if p in remote and not mirroring.refusal(p, remote[p])]
        for path in conflicts.difference(wanted):
            self._note_once(f"You and the agent both changed {path}. Yours was kept.")
        for path, executable, content in self._fetch(wanted):
            with self._trying(path), tempfile.TemporaryFile() as copy:
                while chunk := content.read():
                    copy.write(chunk)
                copy.seek(0)
                if path in conflicts or not self._folder.replace(
                    path, copy, executable, self._base.get(path)
                ):
                    copy.seek(0)
                    aside = self._folder.keep_aside(path, copy)
                    self._notes.append(
                        f"You and the agent both changed {path}. Yours was kept; its is {aside}."
                    )
                self._agree(path, remote[path])

    def _fetch(self, paths: Sequence[str]) -> Iterator[tuple[str, bool, Source]]:
        for batch in _batches(paths):
            with tempfile.TemporaryFile() as tar:
                tar.writelines(self._client.sessions.read_files(self.session.id, batch))
                tar.seek(0)
                asked = set(batch)
                for member, content in members(tar, TreeLimits(MAX_BYTES)):
                    if member.isreg() and member.name in asked:
                        yield member.name, bool(member.mode & stat.S_IXUSR), content

    @contextmanager
    def _trying(self, path: str) -> Iterator[None]:
        """Turn a failure to copy one file into a note, so that it does not hold up the others."""
        try:
            yield
        except BadTree as fault:
            self._note_once(f"{path} was not copied to your folder. {fault}")

    def _push(self, paths: Sequence[str], local: dict[str, str]) -> None:
        for batch in _batches([path for path in paths if path not in local]):
            self._client.sessions.remove_files(self.session.id, batch)
            for path in batch:
                self._agree(path, None)
        self._send([path for path in paths if path in local], local)

    def _send(self, paths: Sequence[str], local: dict[str, str]) -> None:
        if not paths:
            return
        try:
            with tempfile.TemporaryFile() as tar:
                self._folder.pack(paths, tar)
                tar.seek(0)
                self._client.sessions.write_files(self.session.id, tar)
        except Problem as problem:
            if problem.code != "bad_workspace":
                raise
            if len(paths) == 1:
                return self._note_once(f"{paths[0]} was not copied to the agent. {problem.detail}")
            self._send(paths[: len(paths) // 2], local)
            self._send(paths[len(paths) // 2 :], local)
        else:
            self._base.update((path, local[path]) for path in paths)

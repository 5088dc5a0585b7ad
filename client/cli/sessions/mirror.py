"""Keeps the user's folder and a session's workspace alike, by the rules in `protocols.workspace.mirroring`."""

import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pinfold.cli.sessions.folder import MAX_BYTES, Folder
from pinfold.client import Client
from pinfold.isolation.files.trees import BadTree, Source, TreeLimits, members
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.workspace import mirroring

#: Paths in one request. Even the longest fit the limit on a body.
BATCH = 2000


def open_session(client: Client, agent: str, tar: IO[bytes] | None) -> Session:
    if tar is None:
        return client.sessions.create({"agent": agent})
    client.agents.get(agent)  # A wrong name should not cost an upload.
    digest = client.blobs.upload(tar).blob
    try:
        return client.sessions.create({"agent": agent, "workspace": {"blob": digest}})
    finally:
        with suppress(Problem):
            client.blobs.delete(digest)


def _batches(paths: Sequence[str]) -> Iterator[Sequence[str]]:
    return (paths[start : start + BATCH] for start in range(0, len(paths), BATCH))


@contextmanager
def _in_folder() -> Iterator[None]:
    try:
        yield
    except BadTree as fault:
        raise invalid("workspace", str(fault), "bad_workspace") from None


class Mirror:
    """Opens a session on a copy of the folder."""

    def __init__(self, client: Client, agent: str, root: Path) -> None:
        if not root.is_dir():
            raise invalid("workspace", f"{root} is not a folder")
        self._client, self._folder = client, Folder(root)
        self._notes: list[str] = []
        self._said: set[str] = set()
        with _in_folder(), tempfile.TemporaryFile() as tar:
            self._base = self._folder.listing()
            self._folder.pack(self._base, tar)
            tar.seek(0)
            self.session = open_session(client, agent, tar)

    def sync(self, *, push: bool = True) -> list[str]:
        """Gives what the user should be told. Without `push` it also works on a session that has ended."""
        self._notes = []
        with _in_folder():
            pulled, ignored = self._exchange(push)
            if ignored and any(path.endswith(".gitignore") for path in pulled):
                _, ignored = self._exchange(push)
        if ignored:
            self._note_once(
                f"New files that git ignores, such as {min(ignored)}, were not copied to your folder."
            )
        return self._notes

    def _exchange(self, push: bool) -> tuple[list[str], set[str]]:
        """Gives the paths that were pulled, and the agent's new ones that were not, since git ignores them."""
        base, local = self._base, self._folder.listing()
        # Users put their keys into a file once it is ignored, even one that the agent made.
        if dropped := sorted(filter(self._folder.hides, base)):
            others = f", and neither are {len(dropped) - 1} more" if dropped[1:] else ""
            self._notes.append(f"{dropped[0]} is ignored now, so it is no longer mirrored{others}.")
            for path in dropped:
                del base[path]
        known = {*base, *local}
        remote = self._remote(known)
        ignored = self._folder.git.matching(remote.keys() - known)
        remote = {path: mark for path, mark in remote.items() if path not in ignored}
        plan = mirroring.plan(base, local, remote)
        for path in known:
            if local.get(path) == remote.get(path):
                self._agree(path, local.get(path))
        for path, why in plan.refused.items():
            self._note_once(f"{path} was not copied to your folder: {why}.")
        self._pull(plan, remote)
        if push:
            self._push(plan.push, local)
        return plan.pull, ignored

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
        files = sessions.list_files(self.session.id).files
        # A file that the workspace's .gitignore has come to name is not thereby deleted.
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
        """One file that cannot be copied must not hold up the others."""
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

"""For `pinfold acp --git`: a branch in the user's repository that follows the agent's commits."""

import hashlib
from pathlib import Path

from pinfold.cli.sessions.git.commits import Destination
from pinfold.cli.sessions.git.history import History
from pinfold.client import Client
from pinfold.protocols.problems import Problem

#: Git adds a line to this file whenever HEAD moves. It does not exist until the agent first moves HEAD.
_REFLOG = ".git/logs/HEAD"
#: The editor's turn does not end until its commits are fetched, so the fetch may be queued only this long.
QUEUE_SECONDS = 30


class FollowingBranch:
    def __init__(self, client: Client, folder: Path, depth: int | None) -> None:
        self._client, self._folder = client, folder
        self._reflog: bytes | None = None
        self.history: History | None = None
        # An editor gives one command to all of its projects, so a folder without a history must work too.
        try:
            self.history = History(folder, depth)
            self._notes = self.history.notes
        except Problem as problem:
            self._notes = [f"The agent has no git history. {problem.detail}"]

    def update(self, session_id: str, branch: str) -> list[str]:
        """Fetch the agent's new commits after a turn, and return notes for the user."""
        notes, self._notes = self._notes, []
        try:
            if self.history and (reflog := self._read_reflog(session_id)) not in (None, self._reflog):
                self._reflog = reflog
                return notes + self._follow(session_id, branch)
        except (Problem, OSError) as error:
            why = error.detail if isinstance(error, Problem) else error
            again = f"pinfold session fetch {session_id} --branch NAME"
            return [*notes, f"The agent's commits were not fetched. {why}\nTo try again: {again}"]
        return notes

    def _read_reflog(self, session_id: str) -> bytes | None:
        """Return the digest of the agent's reflog, if any. While it is unchanged, no sandbox is spent on a fetch."""
        digest, found = hashlib.sha256(), False
        for chunk in self._client.sessions.read_files(session_id, [_REFLOG]):
            digest.update(chunk)
            found = found or any(chunk)  # An empty tar is all zeros.
        return digest.digest() if found else None

    def _follow(self, session_id: str, branch: str) -> list[str]:
        destination = Destination(self._folder, branch)
        # The mirror has brought the uncommitted changes.
        arrival = destination.receive(self._client, session_id, status=False, patience=QUEUE_SECONDS)
        commit, previous, news = arrival.summary.commit, arrival.previous, destination.news(arrival)
        if commit == previous or not (news or previous):
            return []
        destination.move(arrival, session_id, force=destination.is_as_fetched())
        if previous and arrival.drops_commits:
            return [f"The agent rewrote its history: {branch} went from {previous[:10]} to {commit[:10]}."]
        return [f"The agent's commits are on the branch {branch}, now at {commit[:10]}."]

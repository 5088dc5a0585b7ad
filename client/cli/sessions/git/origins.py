"""The options that give a session's workspace a git history."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli.sessions.git.history import History
from pinfold.cli.sessions.git.waiting import evidence_of
from pinfold.client import Client
from pinfold.protocols.api.repositories import CLONE_FILE, NewClone
from pinfold.protocols.problems import invalid

WithGit = Annotated[
    bool, typer.Option("--git", help="Send the folder's history too, without git's config or hooks.")
]
Repository = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Have the daemon clone this repository, in place of --workspace."),
]
Ref = Annotated[str | None, typer.Option(help="With --repository: a branch, tag or commit to check out.")]
Depth = Annotated[
    int | None, typer.Option(min=1, help="With --git or --repository: take only this many commits.")
]
Submodules = Annotated[
    bool, typer.Option("--submodules", help="With --repository: also clone its submodules.")
]


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a session's workspace comes from. Raises Problem if the options do not go together."""

    workspace: Path | None
    git: bool = False
    repository: str | None = None
    ref: str | None = None
    depth: int | None = None
    submodules: bool = False

    def __post_init__(self) -> None:
        if self.repository is not None and (self.workspace or self.git):
            raise invalid("--repository", "brings its own files and history; leave out --workspace and --git")
        if self.git and not (self.workspace and self.workspace.is_dir()):
            raise invalid("--git", "needs --workspace FOLDER")
        if self.repository is None and (self.ref is not None or self.submodules):
            raise invalid("--submodules" if self.submodules else "--ref", "needs --repository URL")
        if self.depth and not (self.git or self.repository):
            raise invalid("--depth", "needs --git or --repository")

    def history(self) -> History | None:
        return History(self.workspace, self.depth) if self.git and self.workspace else None

    def clone(self, client: Client, agent: str) -> str | None:
        """Have the daemon clone `repository`, and return the clone's blob. Return None if there is no repository."""
        if self.repository is None:
            return None
        request = NewClone(
            repository=self.repository, ref=self.ref or "HEAD", depth=self.depth, submodules=self.submodules
        )
        client.agents.get(agent)  # Check the agent's name before paying for a clone.
        return evidence_of(client, client.repositories.clone(request), "clone_failed")[CLONE_FILE]

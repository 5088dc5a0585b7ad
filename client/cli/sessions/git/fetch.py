"""`pinfold session fetch`."""

from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.sessions.git.commits import Arrival, Destination
from pinfold.cli.terminal import Json, one_line
from pinfold.client import Client

SHOWN_NAMES = 5


def _some(names: list[str]) -> str:
    return one_line(", ".join(names[:SHOWN_NAMES])) + (" and more" if names[SHOWN_NAMES:] else "")


def _notes(arrival: Arrival, session_id: str, branch: str) -> list[str]:
    summary, previous = arrival.summary, arrival.previous
    now = summary.commit[:10]
    if previous is None:
        notes = [f"{branch} is a new branch, at {now}."]
    elif previous == summary.commit:
        notes = [f"{branch} was at {now} already."]
    else:
        how = "was replaced: it went" if arrival.drops_commits else "moved on"
        notes = [f"{branch} {how} from {previous[:10]} to {now}."]
    if summary.uncommitted is None:
        notes.append("git could not tell whether the workspace has uncommitted changes.")
    elif summary.uncommitted:
        notes.append(
            f"Uncommitted changes were left behind, in {_some(summary.uncommitted)}. "
            f"`pinfold session patch {session_id}` has all that changed during the session."
        )
    if summary.other_refs:
        notes.append(f"Other commits were left behind, on {_some(summary.other_refs)}. --ref takes those.")
    return notes


def fetch(
    session_id: Annotated[str, typer.Argument(metavar="SESSION")],
    branch: Annotated[str, typer.Option(metavar="NAME", help="The branch to create or fast-forward.")],
    ref: Annotated[str, typer.Option(help="The ref to fetch from the agent's repository.")] = "HEAD",
    force: Annotated[bool, typer.Option("--force", help="Replace a branch that has other commits.")] = False,
    as_json: Json = False,
) -> None:
    """Bring the agent's commits into the repository in the current folder, and list the new ones."""
    destination = Destination(Path.cwd(), branch)
    with Client() as client:
        arrival = destination.receive(client, session_id, ref=ref)
    news = destination.news(arrival)
    destination.move(arrival, session_id, force=force)
    if as_json:
        commits = [{"commit": commit, "subject": subject} for commit, subject in news]
        facts = {"branch": branch, "previous": arrival.previous, "commits": commits}
        return terminal.print_json(facts | arrival.summary.model_dump())
    for commit, subject in news:
        print(commit[:10], one_line(subject))
    for note in _notes(arrival, session_id, branch):
        terminal.note(note)

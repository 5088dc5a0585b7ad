"""`pinfold session`."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.sessions import chat
from pinfold.cli.sessions.chat import Chat, Screen
from pinfold.cli.sessions.mirror import Mirror, open_session
from pinfold.cli.sessions.patching import apply_patch
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.acp.events import TurnOutcome
from pinfold.protocols.api.sessions import Session
from pinfold.protocols.problems import Problem, invalid

app = typer.Typer()

SessionId = Annotated[str, typer.Argument(metavar="SESSION")]
Workspace = Annotated[
    Path | None,
    typer.Option(metavar="FOLDER|TAR", help="Copy this to /workspace. A folder's ignored files stay out."),
]
Prompts = Annotated[
    list[str] | None,
    typer.Option("--prompt", "-p", help="Say this and leave, in place of reading lines. Repeat it."),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Allow every permission request.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also show thoughts and the agent's stderr.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="By default, standard output.")]


def _open(client: Client, agent: str, workspace: Path | None) -> Session:
    if workspace is None:
        return open_session(client, agent, None)
    if workspace.is_dir():
        return Mirror(client, agent, workspace).session
    with workspace.open("rb") as tar:
        return open_session(client, agent, tar)


def _lines() -> Iterator[str]:
    while (line := chat.ask("> ")) is not None:
        if line.strip():
            yield line


def _converse(talk: Chat, screen: Screen, prompts: Iterable[str], mirror: Mirror | None) -> None:
    completed = True
    for text in prompts:
        _sync(mirror, screen)
        completed = talk.turn(text) is TurnOutcome.COMPLETED and completed
        if talk.ended:
            break
        _sync(mirror, screen, push=False)
    raise typer.Exit(0 if completed else 1)


def _sync(mirror: Mirror | None, screen: Screen, *, push: bool = True) -> None:
    for note in mirror.sync(push=push) if mirror else ():
        screen.aside(f"[files] {terminal.one_line(note)}")


def _leave(client: Client, session_id: str, screen: Screen, mirror: Mirror | None) -> None:
    try:
        client.sessions.close(session_id)
        _sync(mirror, screen, push=False)
    except Problem as problem:
        screen.aside(f"pinfold: {problem.detail}")


@app.command("chat")
def chat_with(
    agent: str,
    workspace: Workspace = None,
    sync: Annotated[
        bool, typer.Option("--sync", help="Mirror the workspace folder both ways, at each turn.")
    ] = False,
    prompts: Prompts = None,
    yes: Yes = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Open a session and talk to it. Ctrl-C cancels a turn; Ctrl-D closes. Exit 1 if a turn did not complete."""
    if sync and workspace is None:
        raise invalid("--sync", "needs --workspace FOLDER")
    chat.leave_on_hangup()
    screen = Screen(as_json=as_json, verbose=verbose)
    with Client() as client, ExitStack() as stack:
        mirror = Mirror(client, agent, workspace) if sync and workspace else None
        session = mirror.session if mirror else _open(client, agent, workspace)
        stack.callback(_leave, client, session.id, screen, mirror)
        chat.await_ready(client, session)
        terminal.note(f"Session {session.id} is open. For its changes: pinfold session patch {session.id}")
        _converse(Chat(client, session.id, screen, yes=yes), screen, prompts or _lines(), mirror)


@app.command("open")
def open_one(agent: str, workspace: Workspace = None, as_json: Json = False) -> None:
    """Open a session, print its id, and leave it running."""
    with Client() as client:
        session = chat.await_ready(client, _open(client, agent, workspace))
    terminal.print_json(session) if as_json else print(session.id)


@app.command()
def attach(
    session_id: SessionId,
    prompts: Prompts = None,
    yes: Yes = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Talk to a session that is open, and leave it running."""
    screen = Screen(as_json=as_json, verbose=verbose)
    with Client() as client:
        session = chat.await_ready(client, client.sessions.get(session_id))
        talk = Chat(client, session.id, screen, yes=yes)
        if session.state == "busy":
            talk.follow(session.turns)
        _converse(talk, screen, prompts or _lines(), None)


@app.command()
def events(
    session_id: SessionId,
    after: Annotated[int, typer.Option(help="An event's id.")] = 0,
    as_json: Json = False,
) -> None:
    """Follow a session's log from its start to its end. With --json, each event is one line."""
    screen = Screen(as_json=as_json, verbose=True, replay=True)
    with Client() as client:
        for event in client.sessions.events(session_id, after=after):
            screen.show(event)


def _show(session: Session, as_json: bool) -> None:
    if as_json:
        return terminal.print_json(session)
    usage = session.usage
    terminal.print_facts(
        session=session.id,
        state=session.state,
        waiting=session.waiting_for and session.waiting_for.detail,
        ended=session.end and session.end.detail,
        agent=session.agent,
        harness=session.release
        and f"{session.profile} version {session.profile_version} ({session.release})",
        model=session.model,
        sandbox=session.shape,
        turns=session.turns,
        asking="; ".join(question.title for question in session.questions) or None,
        tokens=f"{usage.input_tokens} in, {usage.output_tokens} out, in {usage.calls} calls",
        cached=f"{usage.cached_input_tokens} of the input" if usage.cached_input_tokens else None,
        charged=f"{usage.charged_tokens} tokens",
        created=terminal.moment(session.created_at),
    )


@app.command()
def show(session_id: SessionId, as_json: Json = False) -> None:
    """Show a session."""
    with Client() as client:
        _show(client.sessions.get(session_id), as_json)


@app.command("list")
def list_sessions(limit: Limit = 50, as_json: Json = False) -> None:
    """List sessions, newest first."""
    with Client() as client:
        terminal.print_list(
            client.sessions.list,
            limit,
            as_json,
            id=lambda session: session.id,
            agent=lambda session: session.agent or "(conformance)",
            state=lambda session: session.end.reason if session.end else session.state,
            turns=lambda session: session.turns,
            tokens=lambda session: session.usage.input_tokens + session.usage.output_tokens,
            created=lambda session: terminal.moment(session.created_at),
        )


@app.command()
def cancel(session_id: SessionId, as_json: Json = False) -> None:
    """Cancel the open turn. The session goes on."""
    with Client() as client:
        _show(client.sessions.cancel(session_id), as_json)


@app.command()
def close(session_id: SessionId, as_json: Json = False) -> None:
    """End a session. Its log and workspace are kept."""
    with Client() as client:
        _show(client.sessions.close(session_id), as_json)


@app.command()
def calls(session_id: SessionId, limit: Limit = 50, as_json: Json = False) -> None:
    """List the tool calls that the daemon served or denied for a session."""
    with Client() as client:
        client.sessions.get(session_id)
        terminal.print_list(
            lambda **page: client.agents.tool_calls(session=session_id, **page),
            limit,
            as_json,
            at=lambda call: terminal.moment(call.started_at),
            server=lambda call: call.server,
            tool=lambda call: call.tool,
            outcome=lambda call: call.outcome,
        )


def _save(chunks: Iterator[bytes], output: Path | None, as_json: bool) -> None:
    if as_json and output is None:
        raise invalid("--json", "needs --output FILE for the content")
    first = next(chunks, b"")  # A refusal comes here, before any file is touched.
    if output is None and sys.stdout.isatty():
        print(terminal.safe(b"".join([first, *chunks]).decode(errors="replace")), end="")
        return
    with output.open("wb") if output else open(sys.stdout.fileno(), "wb", closefd=False) as file:
        file.write(first)
        file.writelines(chunks)
    if as_json and output:
        terminal.print_json({"file": output, "size_bytes": output.stat().st_size})


@app.command()
def patch(session_id: SessionId, output: Output = None, as_json: Json = False) -> None:
    """Print what has changed in the workspace, in git's format. `session apply` applies it."""
    with Client() as client:
        _save(client.sessions.patch(session_id), output, as_json)


@app.command()
def apply(session_id: SessionId, folder: Path, as_json: Json = False) -> None:
    """Make the workspace's changes in a folder, or none if one does not fit. Exit 1 if any was left out."""
    with Client() as client:
        changed, left_out = apply_patch(b"".join(client.sessions.patch(session_id)), folder)
    if as_json:
        terminal.print_json({"changed": changed, "left_out": left_out})
    else:
        for path in changed:
            print(terminal.one_line(path))
        for path, why in left_out.items():
            terminal.note(f"pinfold: {terminal.one_line(path)} was left out: {why}.")
        if not changed and not left_out:
            terminal.note("The workspace has no changes.")
    raise typer.Exit(1 if left_out else 0)


@app.command()
def workspace(session_id: SessionId, output: Output = None, as_json: Json = False) -> None:
    """Download the whole workspace as a tar."""
    if output is None and sys.stdout.isatty():
        raise invalid("--output", "is needed, since a tar is no use on a terminal")
    with Client() as client:
        _save(client.sessions.workspace(session_id), output, as_json)

"""`pinfold session`."""

import sys
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import labels, terminal
from pinfold.cli.labels import Label
from pinfold.cli.sandboxes import inside
from pinfold.cli.sandboxes.options import Env, Secret
from pinfold.cli.sessions import chat, ledger, modes, opening
from pinfold.cli.sessions.dialogue import Dialogue, prepare
from pinfold.cli.sessions.git.fetch import fetch
from pinfold.cli.sessions.git.history import History
from pinfold.cli.sessions.git.origins import Depth, Origin, Ref, Repository, Submodules, WithGit
from pinfold.cli.sessions.mirror import Mirror
from pinfold.cli.sessions.opening import Terms
from pinfold.cli.sessions.patching import apply_patch
from pinfold.cli.sessions.prompts import read_prompt
from pinfold.cli.sessions.screen import Screen
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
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
    typer.Option(
        "--prompt", "-p", help="Send this prompt and exit, instead of reading lines. May be repeated."
    ),
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Allow every permission request.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Also show thoughts and the agent's stderr.")]
Output = Annotated[
    Path | None, typer.Option("--output", "-o", help="The file to write. By default, standard output.")
]
PromptFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--prompt-file", metavar="FILE", help="Send this file as one prompt, after any -p. - is stdin."
    ),
]
Mode = Annotated[str | None, typer.Option(help="One of the agent's own modes, such as plan.")]
FailOnRefusal = Annotated[
    bool, typer.Option("--fail-on-refusal", help="Exit 1 after a turn in which a permission was refused.")
]


def _mirror(client: Client, agent: str, folder: Path, history: History | None, terms: Terms) -> Mirror:
    mirror = Mirror(client, agent, folder, terms, history)
    for note in history.notes if history else ():
        terminal.note(f"pinfold: {note}")
    return mirror


def _open(client: Client, agent: str, origin: Origin, terms: Terms) -> Session:
    if blob := origin.clone(client, agent):
        terms = {**terms, "workspace": {"blob": blob}}
    if (workspace := origin.workspace) is None:
        return opening.open_session(client, agent, None, terms)
    if workspace.is_dir():
        return _mirror(client, agent, workspace, origin.history(), terms).session
    with workspace.open("rb") as tar:
        return opening.open_session(client, agent, tar, terms)


def _resume(client: Client, session_id: str, agent: str | None, terms: Terms) -> Session:
    later = client.sessions.get(session_id).resumed_by
    session = opening.resume(client, session_id, {**terms, "agent": agent} if agent else terms)
    if later:
        terminal.note(
            f"pinfold: {later} has resumed {session_id} before. This leaves out what was done there."
        )
    return session


def _prompts(texts: list[str] | None, files: list[Path] | None) -> list[str]:
    return [*(texts or ()), *map(read_prompt, files or ())]


@app.command("chat")
def chat_with(
    agent: Annotated[str | None, typer.Argument(help="The agent's name. Not needed with --resume.")] = None,
    workspace: Workspace = None,
    sync: Annotated[
        bool, typer.Option("--sync", help="Mirror the workspace folder both ways, at each turn.")
    ] = False,
    git: WithGit = False,
    repository: Repository = None,
    ref: Ref = None,
    depth: Depth = None,
    submodules: Submodules = False,
    resume: Annotated[
        str | None, typer.Option(metavar="SESSION", help="Continue a session that has ended.")
    ] = None,
    prompts: Prompts = None,
    prompt_files: PromptFiles = None,
    mode: Mode = None,
    yes: Yes = False,
    fail_on_refusal: FailOnRefusal = False,
    label: Label = None,
    env: Env = None,
    secret: Secret = None,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Open a session and talk to it. Ctrl-C cancels a turn; Ctrl-D closes. Exit 1 if a turn did not complete."""
    if sync and not (workspace and workspace.is_dir()):
        raise invalid(
            "--sync", "needs --workspace FOLDER" + (f", and {workspace} is none" if workspace else "")
        )
    if resume and workspace and not sync:
        raise invalid("--workspace", "needs --sync here, since a resumed session has its own files")
    if resume and (git or repository):
        raise invalid(
            "--git" if git else "--repository", "is only for a new session; a resumed one has its own"
        )
    origin = Origin(workspace, git, repository, ref, depth, submodules)
    texts, terms = _prompts(prompts, prompt_files), opening.terms_of(label, env, secret)
    chat.leave_on_hangup()
    with Client() as client:
        mirror = None
        if resume:
            session = _resume(client, resume, agent, terms)
        elif agent is None:
            raise invalid("AGENT", "is needed, or --resume SESSION")
        elif sync and workspace:
            session = (mirror := _mirror(client, agent, workspace, origin.history(), terms)).session
        else:
            session = _open(client, agent, origin, terms)
        with closing(
            Dialogue(client, session, Screen(as_json=as_json, verbose=verbose), yes=yes)
        ) as dialogue:
            dialogue.mirror = Mirror(client, session, workspace) if resume and workspace else mirror
            dialogue.begin(terms, mode)
            raise typer.Exit(0 if dialogue.run(texts, fail_on_refusal=fail_on_refusal) else 1)


@app.command("open")
def open_one(
    agent: str,
    workspace: Workspace = None,
    git: WithGit = False,
    repository: Repository = None,
    ref: Ref = None,
    depth: Depth = None,
    submodules: Submodules = False,
    mode: Mode = None,
    label: Label = None,
    env: Env = None,
    secret: Secret = None,
    as_json: Json = False,
) -> None:
    """Open a session, print its id, and leave it running."""
    origin = Origin(workspace, git, repository, ref, depth, submodules)
    terms = opening.terms_of(label, env, secret)
    with Client() as client:
        session = prepare(client, _open(client, agent, origin, terms), mode)
    terminal.print_json(session) if as_json else print(session.id)


@app.command("resume")
def resume_one(
    session_id: SessionId,
    mode: Mode = None,
    label: Label = None,
    env: Env = None,
    secret: Secret = None,
    as_json: Json = False,
) -> None:
    """Open a session with an ended one's files and conversation, print its id, and leave it running."""
    terms = opening.terms_of(label, env, secret)
    with Client() as client:
        session = prepare(client, _resume(client, session_id, None, terms), mode)
    terminal.print_json(session) if as_json else print(session.id)


@app.command()
def attach(
    session_id: SessionId,
    prompts: Prompts = None,
    prompt_files: PromptFiles = None,
    mode: Mode = None,
    yes: Yes = False,
    fail_on_refusal: FailOnRefusal = False,
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Talk to a session that is open, and leave it running."""
    texts = _prompts(prompts, prompt_files)
    with Client() as client:
        if end := (session := opening.settled(client, session_id)).end:
            raise Problem(409, "session_ended", f"{end.detail} To go on: pinfold session resume {session.id}")
        session = opening.await_ready(client, session)
        if mode is not None:
            modes.choose(client, session.id, mode)
        dialogue = Dialogue(client, session, Screen(as_json=as_json, verbose=verbose), yes=yes)
        raise typer.Exit(0 if dialogue.run(texts, fail_on_refusal=fail_on_refusal) else 1)


@app.command()
def events(
    session_id: SessionId,
    after: Annotated[int, typer.Option(help="Show only the events after the one with this id.")] = 0,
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
        resumed_from=session.resumed_from,
        memory=session.memory,
        resumed_by=session.resumed_by,
        opened_by=session.opened_by and session.opened_by.person,
        labels=" ".join(map("=".join, session.labels.items())) or None,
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
def list_sessions(
    label: Label = None,
    person: labels.Person = None,
    conversation: Annotated[
        str | None,
        typer.Option(metavar="SESSION", help="Show only this conversation, named by its first session."),
    ] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List sessions, newest first."""
    with Client() as client:
        terminal.print_list(
            partial(
                client.sessions.list, labels=labels.parse(label), person=person, conversation=conversation
            ),
            limit,
            as_json,
            id=lambda session: session.id,
            agent=lambda session: session.agent or "(conformance)",
            state=lambda session: session.end.reason if session.end else session.state,
            person=lambda session: session.opened_by and session.opened_by.person,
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
def remove(
    session_id: SessionId,
    conversation: Annotated[
        bool, typer.Option("--conversation", help="Also delete every other session of its conversation.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Delete a session, with its log and files. One that is running is killed first."""
    with Client() as client:
        gone = (
            _remove_conversation(client, session_id) if conversation else [client.sessions.remove(session_id)]
        )
    terminal.show(
        {"items": gone} if conversation else gone[0], as_json, removed=" ".join(each.id for each in gone)
    )


def _remove_conversation(client: Client, name: str) -> list[Session]:
    first = opening.newest(client, name).conversation or name
    gone = []
    while page := client.sessions.list(conversation=first).items:
        gone += [client.sessions.remove(each.id) for each in page]
    return gone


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
    first = next(chunks, b"")  # Any refusal is raised here, before a file is touched.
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
    """Apply the workspace's changes to a folder, or none if one conflicts. Exit 1 if any file was left out."""
    with Client() as client:
        privacy = ledger.find(client.sessions.get(session_id).conversation or session_id, folder).privacy
        changed, left_out = apply_patch(b"".join(client.sessions.patch(session_id)), folder, privacy)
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


app.command()(fetch)
inside.add_commands(
    app, lambda client: client.sessions.inside, lambda client, name: client.sessions.get(name).idle_seconds
)

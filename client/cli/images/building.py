"""What the commands that build share: the recipe's options, and following a build to its end."""

import os
import re
import sys
from typing import Annotated, Any

import typer

from pinfold.cli import terminal
from pinfold.client import Client
from pinfold.protocols.api.builds import Build, BuildState
from pinfold.protocols.problems import invalid

Dockerfile = Annotated[
    str | None,
    typer.Option(help="The Dockerfile's path in the source. By default, the one in the build context."),
]
Target = Annotated[str | None, typer.Option(help="The Dockerfile's stage to stop at.")]
BuildArgs = Annotated[
    list[str] | None,
    typer.Option(
        "--build-arg", metavar="NAME[=VALUE]", help="The value of a Dockerfile ARG. Put no secrets in it."
    ),
]
Secrets = Annotated[
    list[str] | None,
    typer.Option(
        "--secret", metavar="[ID=]NAME", help="One of your secrets, for RUN --mount=type=secret,id=ID."
    ),
]
NoCache = Annotated[bool, typer.Option("--no-cache", help="Discard your layer cache before the build.")]
Pool = Annotated[
    str | None,
    typer.Option(
        "--pool", "--runner-pool", help="The pool to build in. By default, any pool that takes builds."
    ),
]
Shape = Annotated[str | None, typer.Option("--build-shape", help="The size of the build's sandbox.")]
Timeout = Annotated[float | None, typer.Option("--build-timeout", metavar="SECONDS")]

POLL_SECONDS = 0.5


def _secret(argument: str) -> tuple[str, str]:
    """Parse `--secret [ID=]NAME` into the mount's id and the secret's name. Docker's `id=NAME` works too."""
    if re.search(r"(^|,)(src|source|env|type)=", argument):
        advice = "store it with `pinfold secret set NAME < FILE`, and write --secret ID=NAME"
        raise invalid("--secret", f"takes no file or variable; {advice}")
    mount, has_id, name = argument.removeprefix("id=").partition("=")
    return mount, name if has_id else mount


def recipe(build_args: list[str] | None, secrets: list[str] | None, **fields: Any) -> dict[str, Any]:
    """The fields of a `Recipe` that were given."""
    values = {}
    for argument in build_args or ():
        name, has_value, value = argument.partition("=")
        if not has_value and name not in os.environ:
            raise invalid("--build-arg", f"{name} is not in the environment; write {name}=VALUE")
        values[name] = value if has_value else os.environ[name]
    fields["build_args"] = values or None
    fields["secrets"] = dict(map(_secret, secrets or ())) or None
    return {name: value for name, value in fields.items() if value is not None and value is not False}


def follow(client: Client, build: Build) -> Build:
    """Copy the build's output to stderr, and return the build once it is finished."""
    said = None
    while build.state is BuildState.PENDING:
        if build.waiting_for and build.waiting_for != said:
            said = build.waiting_for
            terminal.note(f"Build {build.id} is pending. {said.detail}")
        build = client.builds.get(build.id, wait=POLL_SECONDS)
    for event in client.builds.events(build.id):
        if event.type == "output":
            # A progress bar redraws its line with a carriage return.
            text = event.data["text"].replace("\r\n", "\n").replace("\r", "\n")
            print(terminal.safe(text), end="", file=sys.stderr, flush=True)
    return client.builds.get(build.id)


def show(build: Build) -> None:
    failure = build.failure
    terminal.print_facts(
        build=build.id,
        state=build.state,
        waiting=build.waiting_for and build.waiting_for.detail,
        commit=build.commit,
        failure=failure and f"{failure.detail} ({failure.code})",
        image=build.image,
        release=build.release,
    )


def stop_unless_built(build: Build, as_json: bool) -> None:
    if build.state is not BuildState.SUCCEEDED:
        (terminal.print_json if as_json else show)(build)
        raise typer.Exit(0 if build.finished_at is None else 1)

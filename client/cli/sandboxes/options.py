"""The flags that describe a new sandbox."""

from typing import Annotated, Any

import typer

from pinfold.cli.runs.run import variable
from pinfold.client import Client
from pinfold.protocols.problems import invalid

IMAGE_HELP = "builtin:python, builtin:node, NAME:TAG or NAME@sha256:DIGEST."

Env = Annotated[list[str] | None, typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="Set a variable.")]
Secret = Annotated[
    list[str] | None, typer.Option("--secret", metavar="VARIABLE=SECRET", help="Put a secret in a variable.")
]
User = Annotated[
    str | None, typer.Option("--user", "-u", help="The user to act as. By default, the sandbox's user.")
]


def environment(flags: list[str] | None) -> dict[str, str]:
    return dict(map(variable, flags or ()))


def variables(env: list[str] | None, secrets: list[str] | None) -> dict[str, dict[str, str]]:
    """The `env` and `secrets` of a request."""
    if not all("=" in flag for flag in secrets or ()):
        raise invalid(
            "--secret", "must be VARIABLE=SECRET, with the name that `pinfold secret set` was given"
        )
    return {"env": environment(env), "secrets": environment(secrets)}


def described(
    client: Client, image: str, env: list[str] | None, secrets: list[str] | None, **rest: object
) -> dict[str, Any]:
    """Turn the flags into the options of `pinfold.Sandbox`. Pull the image if the tenant lacks it."""
    given = variables(env, secrets)
    if not image.startswith("builtin:"):
        from pinfold.cli.images.image import obtain

        image = obtain(client, image)
    return {"image": image, **given, **rest}

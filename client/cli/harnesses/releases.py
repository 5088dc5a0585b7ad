"""The options that describe a release. `harness test`, `add`, `update` and `build` share them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.protocols.acp.pins import Dialect
from pinfold.protocols.problems import invalid
from pinfold.protocols.text import Unreadable, parse_json

Image = Annotated[str | None, typer.Option("--image", help="NAME@sha256:DIGEST. A tag is refused.")]
Entrypoint = Annotated[str | None, typer.Option("--entrypoint", help="The program that speaks ACP on stdio.")]
Args = Annotated[
    list[str] | None, typer.Option("--arg", help="One argument for it. Repeat it; write --arg=--flag.")
]
WorkingDirectory = Annotated[str | None, typer.Option("--working-directory", help="By default, /workspace.")]
Platform = Annotated[str | None, typer.Option("--platform", help="By default, the daemon's.")]
Protocol = Annotated[str | None, typer.Option("--protocol", help="acp-v1, the only one.")]
Schema = Annotated[
    str | None,
    typer.Option("--configuration-schema", metavar="JSON|FILE", help="What the configuration must fit."),
]
ModelWires = Annotated[
    list[Dialect] | None,
    typer.Option("--model-wire", help="A dialect that it may speak. By default, all but gemini."),
]
Mcp = Annotated[bool | None, typer.Option("--mcp/--no-mcp", help="Whether it may be handed tools.")]
Configuration = Annotated[
    str | None,
    typer.Option(
        "--configuration", metavar="JSON|FILE", help="For CHECKFU_HARNESS_CONFIGURATION. No secrets."
    ),
]


def given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def read_object(option: str, value: str | None) -> dict[str, Any] | None:
    """A JSON object, given on the command line or in a file."""
    if value is None:
        return None
    inline = value.lstrip().startswith("{")
    try:
        document = parse_json(value if inline else Path(value.removeprefix("@")).read_bytes())
    except Unreadable as error:
        raise invalid(option, f"{'the text' if inline else value} {error}") from None
    except OSError as error:
        raise invalid(
            option, f"{value[:200]!r} is neither a JSON object nor a file ({error.strerror})"
        ) from None
    if not isinstance(document, dict):
        raise invalid(option, "must be a JSON object, such as {}")
    return document


def terms(
    entrypoint: str | None,
    args: list[str] | None,
    working_directory: str | None,
    platform: str | None,
    schema: str | None,
    model_wires: list[Dialect] | None,
    mcp: bool | None,
) -> dict[str, Any]:
    """The fields of a `ReleaseContract` that were given."""
    return given(
        entrypoint=entrypoint,
        args=args or None,
        working_directory=working_directory,
        platform=platform,
        configuration_schema=read_object("--configuration-schema", schema),
        model_wires=model_wires or None,
        mcp=mcp,
    )

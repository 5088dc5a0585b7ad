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
    list[str] | None,
    typer.Option(
        "--arg", help="An argument for the entrypoint. May be repeated. Write a flag as --arg=--flag."
    ),
]
WorkingDirectory = Annotated[
    str | None, typer.Option("--working-directory", help="Where the harness starts. By default, /workspace.")
]
Platform = Annotated[
    str | None, typer.Option("--platform", help="The image's platform. By default, the daemon's.")
]
Protocol = Annotated[
    str | None, typer.Option("--protocol", help="The harness's protocol. Only acp-v1 is supported.")
]
Schema = Annotated[
    str | None,
    typer.Option(
        "--configuration-schema", metavar="JSON|FILE", help="A JSON Schema that the configuration must match."
    ),
]
ModelWires = Annotated[
    list[Dialect] | None,
    typer.Option("--model-wire", help="A model API that the harness may use. By default, all but gemini."),
]
Mcp = Annotated[
    bool | None, typer.Option("--mcp/--no-mcp", help="Whether the harness may be given MCP tools.")
]
Configuration = Annotated[
    str | None,
    typer.Option(
        "--configuration",
        metavar="JSON|FILE",
        help="Passed to the harness as CHECKFU_HARNESS_CONFIGURATION. Put no secrets in it.",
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

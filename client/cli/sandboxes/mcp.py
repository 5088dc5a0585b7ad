"""`pinfold mcp`."""

from typing import Annotated

import typer

from pinfold.cli import private
from pinfold.cli.sandboxes import options
from pinfold.cli.sandboxes.options import Env, Secret
from pinfold.protocols.api.runs import DEFAULT_IMAGE

LABEL = "pinfold.mcp"


def mcp(
    image: Annotated[str, typer.Option(help=options.IMAGE_HELP)] = DEFAULT_IMAGE,
    env: Env = None,
    secret: Secret = None,
    vcpu: float | None = None,
    memory_mb: int | None = None,
    disk_mb: int | None = None,
    no_egress: Annotated[bool, typer.Option("--no-egress", help="Block all outgoing connections.")] = False,
    linger: Annotated[
        float,
        typer.Option(
            min=1, max=86400, metavar="SECONDS", help="How long the sandbox lasts if this server is killed."
        ),
    ] = 60,
    as_json: Annotated[bool, typer.Option("--json", help="Report a failure to start as JSON.")] = False,
) -> None:
    """Run an MCP server on stdio, with tools that run code and commands in a sandbox of its own."""
    import trio

    from pinfold.cli.sandboxes.mcp_tools import serve

    with private.connect() as client:
        wanted = options.described(
            *(client, image, env, secret),
            vcpu=vcpu,
            memory_mb=memory_mb,
            disk_mb=disk_mb,
            egress=[] if no_egress else None,
            labels={LABEL: "true"},
        )
        trio.run(serve, client.link, wanted, linger)

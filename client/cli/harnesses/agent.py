"""`pinfold agent`."""

from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.harnesses.releases import given
from pinfold.cli.sandboxes.options import Env, Secret, variables
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.acp.pins import Permissions
from pinfold.protocols.api.agents import Agent

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME")]
Route = Annotated[
    str | None,
    typer.Option("--model", metavar="ROUTE", help="A model route from `agent catalog`, or builtin:scripted."),
]
Sandbox = Annotated[
    str | None, typer.Option("--sandbox", metavar="SHAPE", help="The size of each session's sandbox.")
]
Grants = Annotated[
    list[str] | None,
    typer.Option(
        "--grant", metavar="TOOL", help="Let the agent call TOOL, SERVER/TOOL or SERVER/*. May be repeated."
    ),
]
Budget = Annotated[
    int | None, typer.Option("--token-budget", help="The most model tokens that one session may spend.")
]
Policy = Annotated[Permissions | None, typer.Option(help="Who answers permission requests. By default, ask.")]
Idle = Annotated[float | None, typer.Option(help="Close a session that is idle this long.")]
TurnTime = Annotated[float | None, typer.Option(help="Cancel a turn that takes this long.")]
Total = Annotated[float | None, typer.Option(help="Close a session this long after its start.")]


def _show(agent: Agent, as_json: bool) -> None:
    if as_json:
        return terminal.print_json(agent)
    terminal.print_facts(
        agent=agent.name,
        harness=agent.harness,
        model=agent.model or "none",
        sandbox=agent.shape,
        token_budget=agent.token_budget,
        grants=", ".join(agent.grants) or None,
        permissions=agent.permissions,
        env=" ".join(map("=".join, agent.env.items())) or None,
        secrets=" ".join(map("=".join, agent.secrets.items())) or None,
        seconds=f"idle {agent.idle_seconds:g}, turn {agent.turn_seconds:g}, total {agent.total_seconds:g}",
        published="yes" if agent.published else f"no; run `pinfold agent publish {agent.name}`",
    )


@app.command()
def create(
    name: Name,
    harness: Annotated[str, typer.Option(metavar="PROFILE")],
    model: Route = None,
    sandbox: Sandbox = None,
    grants: Grants = None,
    token_budget: Budget = None,
    permissions: Policy = None,
    idle_seconds: Idle = None,
    turn_seconds: TurnTime = None,
    total_seconds: Total = None,
    env: Env = None,
    secret: Secret = None,
    as_json: Json = False,
) -> None:
    """Create an agent. It takes no session until it is published."""
    fields = given(
        model=model, shape=sandbox, grants=grants, token_budget=token_budget, permissions=permissions
    )
    times = given(idle_seconds=idle_seconds, turn_seconds=turn_seconds, total_seconds=total_seconds)
    fields |= variables(env, secret)
    with Client() as client:
        _show(client.agents.create({"name": name, "harness": harness, **fields, **times}), as_json)


@app.command()
def update(
    name: Name,
    harness: Annotated[str | None, typer.Option(metavar="PROFILE")] = None,
    model: Route = None,
    sandbox: Sandbox = None,
    grants: Grants = None,
    token_budget: Budget = None,
    permissions: Policy = None,
    idle_seconds: Idle = None,
    turn_seconds: TurnTime = None,
    total_seconds: Total = None,
    env: Env = None,
    secret: Secret = None,
    unset: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Remove a variable.")] = None,
    no_model: Annotated[bool, typer.Option("--no-model")] = False,
    no_grants: Annotated[bool, typer.Option("--no-grants")] = False,
    no_token_budget: Annotated[bool, typer.Option("--no-token-budget")] = False,
    as_json: Json = False,
) -> None:
    """Change an agent, for sessions opened from now on. --grant replaces all of its grants; --env adds."""
    fields = given(
        harness=harness, model=model, shape=sandbox, token_budget=token_budget, permissions=permissions
    )
    times = given(idle_seconds=idle_seconds, turn_seconds=turn_seconds, total_seconds=total_seconds)
    clear = [field for field, asked in (("model", no_model), ("token_budget", no_token_budget)) if asked]
    patch = fields | times | given(grants=[] if no_grants else grants or None, clear=clear, unset=unset)
    patch |= variables(env, secret)
    with Client() as client:
        _show(client.agents.update(name, patch), as_json)


@app.command()
def publish(name: Name, as_json: Json = False) -> None:
    """Let sessions be opened with an agent. Its profile must have passed conformance."""
    with Client() as client:
        _show(client.agents.publish(name), as_json)


@app.command()
def show(name: Name, as_json: Json = False) -> None:
    """Show an agent."""
    with Client() as client:
        _show(client.agents.get(name), as_json)


@app.command("list")
def list_agents(limit: Limit = 50, as_json: Json = False) -> None:
    """List agents."""
    with Client() as client:
        terminal.print_list(
            client.agents.list,
            limit,
            as_json,
            name=lambda agent: agent.name,
            harness=lambda agent: agent.harness,
            model=lambda agent: agent.model,
            sandbox=lambda agent: agent.shape,
            published=lambda agent: "yes" if agent.published else "no",
        )


@app.command()
def remove(name: Name, as_json: Json = False) -> None:
    """Delete an agent. Its running sessions go on."""
    with Client() as client:
        removed = client.agents.delete(name)
    terminal.print_json(removed) if as_json else terminal.note(f"Removed {removed.name}.")


@app.command()
def catalog(as_json: Json = False) -> None:
    """List the model routes and tools that you may give to an agent."""
    with Client() as client:
        found = client.agents.catalog()
    if as_json:
        return terminal.print_json(found)
    rows = [
        ("model", route.name, f"{route.model} ({', '.join([*route.dialects, *route.later_dialects])})")
        for route in found.models
    ]
    rows += [
        ("tools", server.name, server.unavailable or ", ".join(server.tools)) for server in found.tool_servers
    ]
    terminal.print_table(("kind", "name", "offers"), rows)


@app.command()
def usage(as_json: Json = False) -> None:
    """Show the tokens that your agents have spent in this budget period."""
    with Client() as client:
        spent = client.agents.usage()
    terminal.print_json(spent) if as_json else terminal.print_facts(**dict(spent))

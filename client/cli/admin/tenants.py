"""`pinfold tenant`, `pinfold token` and `pinfold audit`. They need an operator's token."""

from functools import partial
from typing import Annotated, Any

import typer

from pinfold.cli import terminal
from pinfold.cli.terminal import Json, Limit, moment, size
from pinfold.client import Client
from pinfold.protocols.api.tenants import Scope, Tenant, hashed

tenant_app = typer.Typer()
token_app = typer.Typer()

Weight = Annotated[
    float | None, typer.Option(help="The tenant's share of a busy host, relative to other tenants' weights.")
]
Quota = Annotated[int | None, typer.Option(min=0, help="Give 0 to use the value in the daemon's config.")]
Rate = Annotated[float | None, typer.Option(min=0, help="Give 0 to use the value in the daemon's config.")]
OfTenant = Annotated[str | None, typer.Option(help="The tenant's name. By default, your own tenant.")]


def _settings(weight: float | None, **quotas: float | None) -> dict[str, Any]:
    given = {name: value or None for name, value in quotas.items() if value is not None}
    return given if weight is None else given | {"weight": weight}


def _show(tenant: Tenant, as_json: bool) -> None:
    usage = tenant.usage
    terminal.show(
        tenant,
        as_json,
        **tenant.model_dump(exclude={"usage", "created_at"}),
        runs=usage.runs,
        cpu_seconds=round(usage.cpu_seconds, 1),
        memory_mb_seconds=round(usage.memory_mb_seconds),
        stored=size(usage.stored_bytes),
    )


@tenant_app.command("create")
def create_tenant(
    name: str,
    weight: Weight = None,
    max_leases: Quota = None,
    max_queued: Quota = None,
    max_stored_mb: Quota = None,
    requests_per_second: Rate = None,
    as_json: Json = False,
) -> None:
    """Create a tenant, and show its first token once."""
    settings = _settings(
        weight,
        max_leases=max_leases,
        max_queued=max_queued,
        max_stored_mb=max_stored_mb,
        requests_per_second=requests_per_second,
    )
    with Client() as client:
        made = client.tenants.create({"name": name, **settings})
    terminal.show(made, as_json, name=made.name, token=made.token)


@tenant_app.command()
def change(
    name: str,
    weight: Weight = None,
    max_leases: Quota = None,
    max_queued: Quota = None,
    max_stored_mb: Quota = None,
    requests_per_second: Rate = None,
    as_json: Json = False,
) -> None:
    """Change a tenant's weight or quotas."""
    settings = _settings(
        weight,
        max_leases=max_leases,
        max_queued=max_queued,
        max_stored_mb=max_stored_mb,
        requests_per_second=requests_per_second,
    )
    with Client() as client:
        _show(client.tenants.change(name, settings), as_json)


@tenant_app.command()
def disable(name: str, as_json: Json = False) -> None:
    """Refuse a tenant's tokens. Its data stays."""
    with Client() as client:
        _show(client.tenants.change(name, {"disabled": True}), as_json)


@tenant_app.command()
def enable(name: str, as_json: Json = False) -> None:
    """Accept a disabled tenant's tokens again."""
    with Client() as client:
        _show(client.tenants.change(name, {"disabled": False}), as_json)


@tenant_app.command()
def show(
    name: Annotated[
        str | None, typer.Argument(help="By default your own tenant, which any token may see.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show a tenant's quotas and usage."""
    with Client() as client:
        _show(client.tenants.get(name) if name else client.tokens.identity().tenant, as_json)


@tenant_app.command("list")
def list_tenants(limit: Limit = 1000, as_json: Json = False) -> None:
    """List tenants, with their usage."""
    with Client() as client:
        terminal.print_list(
            client.tenants.list,
            limit,
            as_json,
            name=lambda t: t.name,
            state=lambda t: "disabled" if t.disabled else "enabled",
            weight=lambda t: f"{t.weight:g}",
            max_leases=lambda t: t.max_leases,
            runs=lambda t: t.usage.runs,
            cpu_seconds=lambda t: round(t.usage.cpu_seconds, 1),
            stored=lambda t: size(t.usage.stored_bytes),
        )


@token_app.command("create")
def create_token(
    tenant: OfTenant = None,
    name: Annotated[str, typer.Option(help="A name to remember the token by.")] = "",
    scope: Annotated[
        list[Scope] | None, typer.Option(help="What the token may do. By default, read and write.")
    ] = None,
    expires_in_days: float | None = None,
    person: Annotated[
        str | None,
        typer.Option(
            help="The person who owns the token's work. Give a replacement token the same person. By "
            "default, the token's id."
        ),
    ] = None,
    own_only: Annotated[
        bool, typer.Option("--own-only", help="Limit the token to its person's sessions, sandboxes and runs.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Create a token, and show it once."""
    lifetime = None if expires_in_days is None else expires_in_days * 86400
    request: dict[str, Any] = {
        "tenant": tenant,
        "name": name,
        "scopes": scope or [Scope.READ, Scope.WRITE],
        "expires_in_seconds": lifetime,
    }
    if person is not None or own_only:  # An older daemon refuses these fields.
        request |= {"person": person, "own_only": own_only}
    with Client() as client:
        made = client.tokens.create(request)
    terminal.show(
        made,
        as_json,
        id=made.id,
        tenant=made.tenant,
        person=made.person,
        expires=moment(made.expires_at),
        token=made.token,
    )


@token_app.command("list")
def list_tokens(tenant: OfTenant = None, limit: Limit = 100, as_json: Json = False) -> None:
    """List a tenant's tokens."""
    with Client() as client:
        terminal.print_list(
            partial(client.tokens.list, tenant=tenant),
            limit,
            as_json,
            id=lambda t: t.id,
            name=lambda t: t.name,
            person=lambda t: None if t.person == t.id else t.person,
            scopes=lambda t: ",".join(t.scopes) + (" (own only)" if t.own_only else ""),
            expires=lambda t: moment(t.expires_at),
            revoked=lambda t: moment(t.revoked_at),
        )


@token_app.command()
def revoke(token_id: str, as_json: Json = False) -> None:
    """Revoke a token, by its id or by the token itself."""
    if token_id.startswith("pf_"):
        token_id = hashed(token_id.strip())
    with Client() as client:
        token = client.tokens.revoke(token_id)
    terminal.show(token, as_json, id=token.id, revoked=moment(token.revoked_at))


def audit(limit: Limit = 50, as_json: Json = False) -> None:
    """List what operators did, newest first."""
    with Client() as client:
        terminal.print_list(
            client.host.audit,
            limit,
            as_json,
            time=lambda entry: moment(entry.at),
            actor=lambda entry: entry.actor,
            action=lambda entry: entry.action,
            target=lambda entry: entry.target,
            detail=lambda entry: " ".join(f"{key}={value}" for key, value in entry.detail.items()) or None,
        )

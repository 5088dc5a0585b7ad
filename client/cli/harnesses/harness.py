"""`pinfold harness`."""

import json
import shlex
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli import private, terminal
from pinfold.cli.contracts.receipt import Key, public_key
from pinfold.cli.harnesses import conformance
from pinfold.cli.harnesses.build import harness_build_app
from pinfold.cli.harnesses.conformance import Route, Sandbox, Timeout
from pinfold.cli.harnesses.releases import (
    Args,
    Configuration,
    Entrypoint,
    Image,
    Mcp,
    ModelWires,
    Platform,
    Protocol,
    Schema,
    WorkingDirectory,
    given,
    read_object,
    terms,
)
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.acp import revisions
from pinfold.protocols.api.harnesses import (
    DRIVER,
    EVIDENCE_TYPE,
    Findings,
    NewProfile,
    Profile,
    ProfilePatch,
)
from pinfold.protocols.api.host import Signed
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.tolerance import read_reply

app = typer.Typer()
app.add_typer(harness_build_app, name="build")


class Source(StrEnum):
    OCI = "oci"
    RELEASE = "release"


class TrialSource(StrEnum):
    OCI = "oci"


From = Annotated[Source, typer.Argument(help="An image, or a release that exists.")]
ProfileName = Annotated[str, typer.Argument(metavar="NAME", help="The profile.")]
ReleaseId = Annotated[str | None, typer.Option("--release", metavar="ID")]
Driver = Annotated[str | None, typer.Option(help=f"{DRIVER}, the only one.")]
Verify = Annotated[bool, typer.Option("--verify", help="Then run conformance on the new version, and wait.")]
Version = Annotated[int | None, typer.Option(help="The profile's version. By default, the newest.")]

#: Stands for a release that does not exist yet, so that the rest is checked before one is made.
_ANY_RELEASE = "hrel"


def _check_source(source: Source, release: str | None, fields: dict[str, Any]) -> None:
    if source is Source.OCI and release is not None:
        raise invalid("--release", "goes with the source `release`, not with `oci`")
    if source is Source.RELEASE and release is None:
        raise invalid("--release", "is needed; `pinfold harness releases` lists them")
    if source is Source.RELEASE and fields:
        raise invalid(next(iter(fields)), "is fixed in a release; use the source `oci` to change it")


def _show_profile(profile: Profile) -> None:
    terminal.print_facts(
        profile=profile.name,
        version=profile.version,
        release=profile.release,
        configuration=json.dumps(profile.configuration, ensure_ascii=False),
        verified="yes" if profile.verified else f"no; run `pinfold harness verify {profile.name} --wait`",
        declared=", ".join(profile.declared) or None,
        realized=", ".join(profile.realized) or None,
    )


def _adopted(
    client: Client,
    profile: Profile,
    verify: bool,
    sandbox: str | None,
    model: str | None,
    as_json: bool,
    **extra: str,
) -> None:
    result = conformance.verify(client, profile, sandbox, model) if verify else None
    profile = client.profiles.get(profile.id, version=profile.version)
    if as_json:
        terminal.print_json(profile.model_dump(mode="json") | extra | given(verification=result))
    else:
        if result:
            conformance.show(result)
            print()
        _show_profile(profile)
    if result:
        conformance.conclude(result)


@app.command("test")
def try_image(
    source: Annotated[TrialSource, typer.Argument()],
    name: Annotated[str | None, typer.Option(help="The name to record in the signed evidence.")] = None,
    image: Image = None,
    entrypoint: Entrypoint = None,
    args: Args = None,
    protocol: Protocol = None,
    working_directory: WorkingDirectory = None,
    platform: Platform = None,
    schema: Schema = None,
    model_wires: ModelWires = None,
    mcp: Mcp = None,
    configuration: Configuration = None,
    sandbox: Sandbox = None,
    model: Route = None,
    timeout: Timeout = None,
    as_json: Json = False,
) -> None:
    """Run conformance on an image, and register nothing."""
    trial = terms(entrypoint, args, working_directory, platform, schema, model_wires, mcp)
    request = given(
        trial=trial | given(image=image, protocol=protocol),
        name=name,
        configuration=read_object("--configuration", configuration),
        shape=sandbox,
        model=model,
        timeout_seconds=timeout,
    )
    with private.connect() as client:
        started = client.profiles.verify(request)
        try:
            result = conformance.wait(client, started)
        except KeyboardInterrupt:
            with suppress(Problem):
                client.profiles.cancel_conformance(started.id)
            raise
    conformance.report(result, as_json)


@app.command()
def add(
    source: From,
    name: Annotated[str, typer.Option(help="The new profile's name.")],
    image: Image = None,
    entrypoint: Entrypoint = None,
    args: Args = None,
    protocol: Protocol = None,
    working_directory: WorkingDirectory = None,
    platform: Platform = None,
    schema: Schema = None,
    model_wires: ModelWires = None,
    mcp: Mcp = None,
    release: ReleaseId = None,
    driver: Driver = None,
    configuration: Configuration = None,
    verify: Verify = False,
    sandbox: Sandbox = None,
    model: Route = None,
    as_json: Json = False,
) -> None:
    """Register an image as a release, and create a profile from that release."""
    fields = terms(entrypoint, args, working_directory, platform, schema, model_wires, mcp)
    fields |= given(image=image, protocol=protocol)
    _check_source(source, release, fields)
    request = given(name=name, driver=driver, configuration=read_object("--configuration", configuration))
    NewProfile(**request, release=release or _ANY_RELEASE)
    with Client() as client:
        if release is None:
            release = client.releases.create(fields).id
            again = ["add", "release", "--name", name, "--release", release]
            terminal.note(f"Release {release} exists. To go on from here: {_command(again, configuration)}")
        profile = client.profiles.create(request | {"release": release})
        _adopted(client, profile, verify, sandbox, model, as_json)


def _command(words: list[str], configuration: str | None) -> str:
    configured = [] if configuration is None else ["--configuration", configuration]
    return shlex.join(["pinfold", "harness", *words, "--driver", DRIVER, *configured])


def _move(name: str, release: str, version: int) -> list[str]:
    return ["update", name, "release", "--release", release, "--expected-version", str(version)]


@app.command()
def update(
    name: ProfileName,
    source: From,
    expected_version: Annotated[
        int | None, typer.Option(help="Refuse unless the profile is at this version.")
    ] = None,
    image: Image = None,
    entrypoint: Entrypoint = None,
    args: Args = None,
    no_args: Annotated[bool, typer.Option("--no-args", help="Drop the current version's arguments.")] = False,
    protocol: Protocol = None,
    working_directory: WorkingDirectory = None,
    platform: Platform = None,
    schema: Schema = None,
    model_wires: ModelWires = None,
    mcp: Mcp = None,
    release: ReleaseId = None,
    driver: Driver = None,
    configuration: Configuration = None,
    verify: Verify = False,
    sandbox: Sandbox = None,
    model: Route = None,
    as_json: Json = False,
) -> None:
    """Move a profile to a new version. Options that are left out are inherited from the current one."""
    fields = given(args=[] if no_args else None, image=image, protocol=protocol)
    fields |= terms(entrypoint, args, working_directory, platform, schema, model_wires, mcp)
    _check_source(source, release, fields)
    patch = given(driver=driver, configuration=read_object("--configuration", configuration))
    checks = [
        "--verify",
        *(["--sandbox", sandbox] if sandbox else []),
        *(["--model", model] if model else []),
    ]
    with Client() as client:
        before = client.profiles.get(name)
        revisions.expect_version(before, before.version if expected_version is None else expected_version)
        ProfilePatch(**patch, expected_version=before.version, release=release or _ANY_RELEASE)
        if release is None:
            release = client.releases.create(
                revisions.inherit(client.releases.get(before.release), fields)
            ).id
            recovery = _command([*_move(before.name, release, before.version), *checks], configuration)
            terminal.note(f"Release {release} exists. If the update stops here, recover with: {recovery}")
        profile = client.profiles.update(
            before.id, patch | {"expected_version": before.version, "release": release}
        )
        earlier = None if profile.configuration == before.configuration else json.dumps(before.configuration)
        rollback = _command([*_move(before.name, before.release, profile.version), *checks], earlier)
        terminal.note(f"To roll back: {rollback}")
        _adopted(client, profile, verify, sandbox, model, as_json, rollback=rollback)


@app.command("verify")
def verify_profile(
    name: ProfileName,
    version: Version = None,
    sandbox: Sandbox = None,
    model: Route = None,
    timeout: Timeout = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the findings.")] = False,
    as_json: Json = False,
) -> None:
    """Run conformance on a profile. A version that passes can take sessions."""
    with Client() as client:
        request = given(profile=name, version=version, shape=sandbox, model=model, timeout_seconds=timeout)
        result = client.profiles.verify(request)
        if wait:
            result = conformance.wait(client, result)
        else:
            terminal.note(f"Follow it with: pinfold harness status {result.id} --wait")
    conformance.report(result, as_json)


@app.command()
def status(
    conformance_id: Annotated[str, typer.Argument(metavar="CONFORMANCE")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the findings.")] = False,
    as_json: Json = False,
) -> None:
    """Show a conformance test."""
    with Client() as client:
        result = client.profiles.conformance(conformance_id)
        conformance.report(conformance.wait(client, result) if wait else result, as_json)


def _list_profiles(fetch: Any, limit: int, as_json: bool) -> None:
    terminal.print_list(
        fetch,
        limit,
        as_json,
        name=lambda profile: profile.name,
        version=lambda profile: profile.version,
        release=lambda profile: profile.release,
        verified=lambda profile: "yes" if profile.verified else "no",
        revised=lambda profile: terminal.moment(profile.revised_at),
    )


@app.command("list")
def list_profiles(limit: Limit = 50, as_json: Json = False) -> None:
    """List profiles."""
    with Client() as client:
        _list_profiles(client.profiles.list, limit, as_json)


@app.command()
def history(name: ProfileName, limit: Limit = 50, as_json: Json = False) -> None:
    """List a profile's versions."""
    with Client() as client:
        _list_profiles(lambda **page: client.profiles.revisions(name, **page), limit, as_json)


@app.command()
def releases(limit: Limit = 50, as_json: Json = False) -> None:
    """List releases."""
    with Client() as client:
        terminal.print_list(
            client.releases.list,
            limit,
            as_json,
            id=lambda release: release.id,
            image=lambda release: release.image,
            entrypoint=lambda release: release.entrypoint,
            created=lambda release: terminal.moment(release.created_at),
        )


@app.command()
def show(name: ProfileName, version: Version = None, as_json: Json = False) -> None:
    """Show a profile."""
    with Client() as client:
        (terminal.print_json if as_json else _show_profile)(client.profiles.get(name, version=version))


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="A profile, or with --release a release's id.")],
    release: Annotated[bool, typer.Option("--release")] = False,
    as_json: Json = False,
) -> None:
    """Delete a profile that no agent uses, or a release that no profile uses."""
    with Client() as client:
        removed = client.releases.delete(name) if release else client.profiles.delete(name)
    terminal.print_json(removed) if as_json else terminal.note(f"Removed {name}.")


@app.command()
def evidence(name: ProfileName, version: Version = None, as_json: Json = False) -> None:
    """Print the signed evidence that a version passed conformance."""
    with Client() as client:
        terminal.print_json(client.profiles.evidence(name, version=version))


@app.command()
def check(
    file: Annotated[Path, typer.Argument(help="A file from `harness evidence` or `harness test --json`.")],
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Check signed evidence. With --key it needs no daemon. Exit 1 if it is forged or records a failure."""
    from pinfold.protocols import signatures

    document = read_object("FILE", f"@{file}") or {}
    signed = Signed.model_validate(document.get("evidence") or document)
    try:
        findings = read_reply(Findings, json.dumps(signatures.verify(signed, EVIDENCE_TYPE, public_key(key))))
    except signatures.Forged as why:
        result = {"valid": False, "detail": str(why)}
        terminal.print_json(result) if as_json else print(terminal.safe(f"Not valid: {why}."))
        raise typer.Exit(1) from None
    if as_json:
        terminal.print_json({"valid": True, "findings": findings})
    else:
        conformance.show_findings(findings)
        terminal.print_facts(
            signature="valid",
            name=findings.subject.name,
            version=findings.subject.version,
            digest=findings.subject.contract.runtime_digest,
            issued=terminal.moment(findings.issued_at),
            result="passed" if findings.passed else "failed",
        )
    raise typer.Exit(0 if findings.passed else 1)

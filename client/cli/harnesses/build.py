"""`pinfold harness build`."""

import re
import shlex
from typing import Annotated

import typer

from pinfold.cli import terminal
from pinfold.cli.harnesses import conformance, releases
from pinfold.cli.images import building
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.api.builds import Build
from pinfold.protocols.api.harnesses import DRIVER, NewProfile, Profile
from pinfold.protocols.problems import Problem, invalid

harness_build_app = typer.Typer(help="Build a release from a git repository.", no_args_is_help=True)


ProfileName = Annotated[str | None, typer.Option(help="The name of the profile that --adopt creates.")]
Adopt = Annotated[bool, typer.Option("--adopt", help="Create a profile from the new release.")]
Verify = Annotated[bool, typer.Option("--verify", help="With --adopt: run conformance too.")]
NoWait = Annotated[
    bool, typer.Option("--no-wait", help="Print the build's state without waiting for it to finish.")
]


def _profile_request(
    name: str | None, adopt: bool, verify: bool, configuration: str | None
) -> NewProfile | None:
    """Make the request for --adopt's profile. This checks the options before the build, which may take an hour."""
    if verify and not adopt:
        raise invalid("--verify", "needs --adopt, since conformance is run on a profile")
    if not adopt:
        return None
    if name is None:
        raise invalid("--adopt", "needs --profile-name")
    settings = releases.read_object("--configuration", configuration) or {}
    return NewProfile(name=name, release="pending", configuration=settings)


def _adopt(client: Client, request: NewProfile) -> Profile:
    try:
        return client.profiles.create(request)
    except Problem as problem:
        if problem.code != "already_exists":
            raise
        # If the command is run again, it finds the profile that it made the first time.
        profile = client.profiles.get(request.name)
        if (profile.release, profile.configuration) == (request.release, request.configuration):
            return profile
        advice = f"Move it with: pinfold harness update {request.name} release --release {request.release}"
        raise Problem(409, problem.code, f"Profile {request.name!r} exists. {advice}") from None


def _hand_off(
    client: Client,
    build: Build,
    name: str | None,
    request: NewProfile | None,
    verify: tuple[str | None, str | None] | None,
    as_json: bool,
) -> None:
    building.stop_unless_built(build, as_json)
    if not as_json:
        building.show(build)
    if request and not build.release:
        raise invalid("--adopt", "this build made an image, not a harness release")
    profile = request and _adopt(client, request.model_copy(update={"release": build.release}))
    verdict = profile and verify and conformance.verify(client, profile, *verify)
    if profile and verdict:
        profile = client.profiles.get(profile.id)
    if as_json:
        terminal.print_json(dict(build) | {"profile": profile, "conformance": verdict})
    elif profile:
        print(f"\nAdopted as profile {profile.name}.\n")
    elif build.release:
        flags = f"--name {shlex.quote(name or 'NAME')} --release {build.release} --driver {DRIVER}"
        print(terminal.safe(f"\npinfold harness add release {flags}"))
    if verdict:
        if not as_json:
            conformance.show(verdict)
        conformance.conclude(verdict)


def on_github(repository: str) -> str:
    return f"https://github.com/{repository}" if re.fullmatch(r"\w[\w-]*/[\w.-]+", repository) else repository


@harness_build_app.command("github", help="Build from GitHub. The URL may be shortened to OWNER/NAME.")
@harness_build_app.command("git", help="Build from any git host, over HTTP(S).")
def from_repository(
    command: typer.Context,
    repository: Annotated[str, typer.Option(metavar="URL")],
    ref: Annotated[str, typer.Option(help="A branch, a tag or a full commit id.")] = "HEAD",
    context: Annotated[
        str | None, typer.Option(help="The repository's folder to use as the build context.")
    ] = None,
    dockerfile: building.Dockerfile = None,
    target: building.Target = None,
    build_arg: building.BuildArgs = None,
    secret: building.Secrets = None,
    submodules: Annotated[
        bool, typer.Option("--submodules", help="Also fetch the repository's submodules.")
    ] = False,
    no_cache: building.NoCache = False,
    pool: building.Pool = None,
    shape: building.Shape = None,
    timeout: building.Timeout = None,
    entrypoint: releases.Entrypoint = None,
    args: releases.Args = None,
    working_directory: releases.WorkingDirectory = None,
    platform: releases.Platform = None,
    schema: releases.Schema = None,
    model_wires: releases.ModelWires = None,
    mcp: releases.Mcp = None,
    profile_name: ProfileName = None,
    configuration: releases.Configuration = None,
    adopt: Adopt = False,
    verify: Verify = False,
    sandbox: conformance.Sandbox = None,
    model: conformance.Route = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    profile = _profile_request(profile_name, adopt, verify, configuration)
    if adopt and no_wait:
        raise invalid("--adopt", "has to wait; give it to `pinfold harness build status` later")
    if command.info_name == "github":
        repository = on_github(repository)
    request = releases.terms(entrypoint, args, working_directory, platform, schema, model_wires, mcp)
    request |= building.recipe(
        build_arg,
        secret,
        repository=repository,
        ref=ref,
        context=context,
        dockerfile=dockerfile,
        target=target,
        submodules=submodules,
        no_cache=no_cache,
        pool=pool,
        shape=shape,
        timeout_seconds=timeout,
    )
    with Client() as client:
        build = client.builds.submit_harness(client.tokens.identity().tenant.name, request)
        if not no_wait:
            terminal.note(f"If this command stops, resume with: pinfold harness build status {build.id}")
            build = building.follow(client, build)
        _hand_off(client, build, profile_name, profile, (sandbox, model) if verify else None, as_json)


@harness_build_app.command()
def status(
    build_id: str,
    profile_name: ProfileName = None,
    configuration: releases.Configuration = None,
    adopt: Adopt = False,
    verify: Verify = False,
    sandbox: conformance.Sandbox = None,
    model: conformance.Route = None,
    no_wait: NoWait = False,
    as_json: Json = False,
) -> None:
    """Show a build's log and wait for it to end. Then adopt and verify its release, if asked to."""
    profile = _profile_request(profile_name, adopt, verify, configuration)
    with Client() as client:
        build = client.builds.get(build_id)
        build = build if no_wait else building.follow(client, build)
        _hand_off(client, build, profile_name, profile, (sandbox, model) if verify else None, as_json)


@harness_build_app.command()
def cancel(build_id: str, as_json: Json = False) -> None:
    """Cancel a build."""
    with Client() as client:
        (terminal.print_json if as_json else building.show)(client.builds.cancel(build_id))


@harness_build_app.command("list")
def list_(limit: Limit = 20, as_json: Json = False) -> None:
    """List builds, newest first."""
    with Client() as client:
        terminal.print_list(
            client.builds.list,
            limit,
            as_json,
            id=lambda build: build.id,
            state=lambda build: build.state,
            source=lambda build: build.repository or "a folder",
            commit=lambda build: build.commit and build.commit[:12],
            release=lambda build: build.release,
            created=lambda build: terminal.moment(build.created_at),
        )

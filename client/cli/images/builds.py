"""`pinfold harness build` and `pinfold verifier build`."""

import os
import re
import secrets
import shlex
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli import terminal
from pinfold.cli.admin import private
from pinfold.cli.harnesses import conformance, releases
from pinfold.cli.images import building
from pinfold.cli.packing import packed
from pinfold.cli.terminal import Json, Limit
from pinfold.client import Client
from pinfold.protocols.api.builds import Build, Recipe
from pinfold.protocols.api.harnesses import DRIVER, NewProfile, Profile
from pinfold.protocols.builds import pinning
from pinfold.protocols.limits import Limits
from pinfold.protocols.oci.references import BUILTIN, DOCKER_HUB, LOCAL, Reference, local_name, parse_name
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.tfp.contract import FILENAME as CONTRACT

harness_build_app = typer.Typer(help="Build a release from a git repository.", no_args_is_help=True)


ProfileName = Annotated[str | None, typer.Option(help="The profile that --adopt creates.")]
Adopt = Annotated[bool, typer.Option("--adopt", help="Create a profile of the release.")]
Verify = Annotated[bool, typer.Option("--verify", help="With --adopt: run conformance too.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Print the build as it is now.")]


def _profile_request(
    name: str | None, adopt: bool, verify: bool, configuration: str | None
) -> NewProfile | None:
    """Checked before the build, which may take an hour."""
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
        # A command that is run again finds the profile that it made.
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


@harness_build_app.command("github", help="Build from GitHub. OWNER/NAME does for the URL.")
@harness_build_app.command("git", help="Build from any git host, over HTTP(S).")
def from_repository(
    command: typer.Context,
    repository: Annotated[str, typer.Option(metavar="URL")],
    ref: Annotated[str, typer.Option(help="A branch, a tag or a full commit id.")] = "HEAD",
    context: Annotated[str | None, typer.Option(help="A folder of the repository.")] = None,
    dockerfile: building.Dockerfile = None,
    target: building.Target = None,
    build_arg: building.BuildArgs = None,
    submodules: Annotated[bool, typer.Option("--submodules", help="Fetch them too.")] = False,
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
    """Show a build's log, wait for its end, and go on from there."""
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


def _limits(text: str | None) -> dict[str, float]:
    pairs = [pair.partition("=") for pair in text.split(",")] if text else []
    limits = Limits.model_validate({name.strip(): value.strip() for name, _, value in pairs})
    return limits.model_dump(mode="json", exclude_unset=True)


def _destination(repository: str, tag: str | None) -> Reference:
    target = parse_name(f"{repository}:{tag}" if tag else repository)
    if target.registry in (BUILTIN, LOCAL) or target.digest:
        raise invalid("--repository", "must be a registry's repository, such as docker.io/me/checkers")
    return target if target.tag else parse_name(f"{target.name}:build-{secrets.token_hex(6)}")


def _push(client: Client, image: str, target: Reference) -> str:
    username, password = (os.environ.get(f"PINFOLD_REGISTRY_{name}") for name in ("USERNAME", "PASSWORD"))
    if not username and target.registry == DOCKER_HUB:  # Docker Hub's token goes to no other registry.
        username, password = os.environ.get("DOCKER_ACCOUNT"), os.environ.get("DOCKER_ACCESS_TOKEN")
    with terminal.progress(f"Pushing {target}"):
        pushed = client.images.push(image, str(target), username=username, password=password)
    if not pushed.public:
        detail = f"{pushed.image} was pushed, but needs a login to pull. Make the repository public."
        raise Problem(422, "image_not_public", detail)
    return pushed.image


def _build_folder(client: Client, folder: Path, request: dict[str, Any]) -> Build:
    def fill(archive: tarfile.TarFile) -> None:
        archive.add(
            folder.resolve(), ".", filter=lambda e: None if e.isdev() or e.name.endswith("/.git") else e
        )

    with packed(fill) as archive:
        upload = client.blobs.upload(archive).blob
    try:
        build = client.builds.submit(request | {"folder": upload})
    finally:
        with suppress(Problem):
            client.blobs.delete(upload)  # The build keeps it for as long as it needs it.
    try:
        return building.follow(client, build)
    except KeyboardInterrupt:
        client.builds.cancel(build.id)
        raise


def _pin(contract: Path, stage: str | None, image: str, limits: dict[str, float]) -> None:
    """The file is read anew, since it may have been edited during the build, and is replaced whole."""
    real = contract.resolve()
    draft = real.with_name(f".{real.name}.new")
    draft.write_bytes(pinning.pin(real.read_bytes(), stage, image, limits))
    shutil.copymode(real, draft)
    draft.replace(real)


def verifier_build(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The checker's folder, with its Dockerfile.")],
    stage: Annotated[str | None, typer.Option(help="The stage to pin, if there are several.")] = None,
    contract: Annotated[
        Path | None, typer.Option(help=f"By default, the {CONTRACT} in DIR or beside it.")
    ] = None,
    limits: Annotated[str | None, typer.Option(help="Write these too: memory_mb=6144,vcpu=1")] = None,
    repository: Annotated[
        str | None, typer.Option(envvar="DOCKER_REPOSITORY", help="Push there, and pin that reference.")
    ] = None,
    tag: Annotated[str | None, typer.Option(help="For the push. By default, a throwaway one.")] = None,
    dockerfile: building.Dockerfile = None,
    target: building.Target = None,
    build_arg: building.BuildArgs = None,
    no_cache: building.NoCache = False,
    pool: building.Pool = None,
    shape: building.Shape = None,
    timeout: building.Timeout = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done.")] = False,
    as_json: Json = False,
) -> None:
    """Build a folder into an image, and pin its digest in the contract."""
    if not any(
        (folder / name).is_file()
        for name in ([dockerfile] if dockerfile else ["Dockerfile", "Containerfile"])
    ):
        raise invalid("DIR", f"{folder} has no {dockerfile or 'Dockerfile'}; name the checker's own folder")
    beside = (folder / CONTRACT, folder.resolve().parent / CONTRACT)
    contract = contract or next((path for path in beside if path.is_file()), None)
    if contract is None and (stage or limits):
        raise invalid("--contract", f"there is no {CONTRACT} in or beside {folder}; name one")
    stage = pinning.choose_stage(contract.read_bytes(), stage)[1] if contract else None
    asked, destination = _limits(limits), _destination(repository, tag) if repository else None
    options = {"dockerfile": dockerfile, "target": target, "no_cache": no_cache, "pool": pool, "shape": shape}
    request = building.recipe(build_arg, **options, timeout_seconds=timeout)
    Recipe.model_validate(request)
    with suppress(Problem):  # A folder may have a name that no image can.
        request["name"] = local_name(folder.resolve().name.lower()).name
    facts: dict[str, Any] = {"contract": contract, "stage": stage, "limits": asked or None}
    if dry_run:
        facts = {
            "would_build": folder,
            "would_push": destination,
            "would_pin": facts.pop("contract"),
            **facts,
        }
    else:
        with private.connect() as client:
            building.stop_unless_built(build := _build_folder(client, folder, request), as_json)
            assert build.image is not None
            image = _push(client, build.image, destination) if destination else build.image
        if contract:
            _pin(contract, stage, image, asked)
        facts = {"image_ref": image, "digest": image.partition("@")[2], "build": build.id, **facts}
    terminal.print_json(facts) if as_json else terminal.print_facts(**facts)

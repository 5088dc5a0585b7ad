"""`pinfold verifier build`."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from pinfold.cli import private, terminal
from pinfold.cli.images import building, folders
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols.api.builds import Recipe
from pinfold.protocols.builds import pinning
from pinfold.protocols.limits import Limits
from pinfold.protocols.oci.references import BUILTIN, DOCKER_HUB, LOCAL, Reference, local_name, parse_name
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.tfp.contract import FILENAME as CONTRACT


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


def _pin(contract: Path, stage: str | None, image: str, limits: dict[str, float]) -> None:
    """Write the image's digest into the contract, replacing the file atomically.

    The file is read again, since it may have been edited during the build.
    """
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
    limits: Annotated[
        str | None,
        typer.Option(help="Also write these limits into the contract, such as memory_mb=6144,vcpu=1"),
    ] = None,
    repository: Annotated[
        str | None,
        typer.Option(
            envvar="DOCKER_REPOSITORY", help="Push the image to this repository, and pin that reference."
        ),
    ] = None,
    tag: Annotated[str | None, typer.Option(help="The tag to push. By default, a throwaway tag.")] = None,
    dockerfile: building.Dockerfile = None,
    target: building.Target = None,
    build_arg: building.BuildArgs = None,
    secret: building.Secrets = None,
    no_cache: building.NoCache = False,
    pool: building.Pool = None,
    shape: building.Shape = None,
    timeout: building.Timeout = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be done.")] = False,
    as_json: Json = False,
) -> None:
    """Build a folder into an image, and pin its digest in the contract."""
    source = folders.read(folder, dockerfile)
    beside = (folder / CONTRACT, folder.resolve().parent / CONTRACT)
    contract = contract or next((path for path in beside if path.is_file()), None)
    if contract is None and (stage or limits):
        raise invalid("--contract", f"there is no {CONTRACT} in or beside {folder}; name one")
    stage = pinning.choose_stage(contract.read_bytes(), stage)[1] if contract else None
    asked, destination = _limits(limits), _destination(repository, tag) if repository else None
    options = {"dockerfile": dockerfile, "target": target, "no_cache": no_cache, "pool": pool, "shape": shape}
    request = building.recipe(build_arg, secret, **options, timeout_seconds=timeout)
    Recipe.model_validate(request)
    with suppress(Problem):  # The folder's name may not be a valid image name.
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
            building.stop_unless_built(build := folders.build(client, source, request), as_json)
            assert build.image is not None
            image = _push(client, build.image, destination) if destination else build.image
        if contract:
            _pin(contract, stage, image, asked)
        facts = {"image_ref": image, "digest": image.partition("@")[2], "build": build.id, **facts}
    terminal.print_json(facts) if as_json else terminal.print_facts(**facts)

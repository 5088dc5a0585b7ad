"""`pinfold image`."""

import contextlib
import sys
import tarfile
from http import HTTPStatus
from pathlib import Path
from typing import IO, Annotated

import typer

from pinfold.cli import private
from pinfold.cli.images import building, folders
from pinfold.cli.packing import packed
from pinfold.cli.secret import read_value
from pinfold.cli.terminal import Json, Limit, moment, print_facts, print_json, print_list, progress, size
from pinfold.client import Client
from pinfold.protocols.api.builds import Recipe
from pinfold.protocols.api.images import ImageState, ImageView
from pinfold.protocols.oci.references import (
    BUILTIN,
    LOCAL,
    is_digest,
    names_given,
    parse_name,
    parse_registry,
)
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import Unreadable, decode_text

app = typer.Typer()

Image = Annotated[str, typer.Argument(help="NAME:TAG, a pinned reference, a built-in image, or a digest.")]
Registry = Annotated[str, typer.Argument(help="The registry's host, such as ghcr.io or docker.io.")]
POLL_SECONDS = 0.5


def _open(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    if str(path) == "-":
        return contextlib.nullcontext(sys.stdin.buffer)
    if not path.is_dir():
        return path.open("rb")
    names = [name for name in ("index.json", "blobs") if (path / name).exists()]
    if "index.json" not in names:
        raise invalid("PATH", f"{path} has no index.json, so it is not an OCI layout")

    def fill(archive: tarfile.TarFile) -> None:
        archive.dereference = True
        for name in names:
            archive.add(path / name, name)

    return packed(fill)


@app.command("import")
def import_(
    path: Annotated[
        Path, typer.Argument(help="An OCI layout, OCI archive or `docker save` file; - is stdin.")
    ],
    name: Annotated[
        str | None,
        typer.Option(help="The image's NAME[:TAG]. If the archive has several images, this also picks one."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Import an image, and print the reference to run it by."""
    with _open(path) as archive, private.connect() as client, progress(f"Importing {path}"):
        view = client.images.upload(archive, name=name)
    print_json(view) if as_json else print(view.image)


@app.command()
def build(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The context, with its Dockerfile.")],
    name: Annotated[str, typer.Option("--name", "--tag", "-t", help="What to call it: NAME[:TAG].")],
    dockerfile: building.Dockerfile = None,
    target: building.Target = None,
    build_arg: building.BuildArgs = None,
    secret: building.Secrets = None,
    no_cache: building.NoCache = False,
    pool: building.Pool = None,
    shape: building.Shape = None,
    timeout: building.Timeout = None,
    as_json: Json = False,
) -> None:
    """Build a folder into an image that you can run by its name. Exit 1 if the build fails."""
    source = folders.read(folder, dockerfile)
    options = {"dockerfile": dockerfile, "target": target, "no_cache": no_cache, "pool": pool, "shape": shape}
    request = building.recipe(build_arg, secret, **options, timeout_seconds=timeout)
    Recipe.model_validate(request)
    names_given(name)
    with private.connect() as client:
        building.stop_unless_built(made := folders.build(client, source, request | {"name": name}), as_json)
    print_json(made) if as_json else print(made.image)


def _progress(view: ImageView) -> str | None:
    if not view.progress or view.state.settled:
        return None
    total, done = max(view.size_bytes, 1), view.progress
    fetched, unpacked = done.downloaded_bytes * 100 // total, done.unpacked_bytes * 100 // total
    return f"{fetched}% of {size(total)} downloaded, {unpacked}% unpacked"


def settled(client: Client, view: ImageView) -> ImageView:
    """Wait for a pull, and show its progress."""
    if not view.state.settled:
        with progress(f"Pulling {view.image}") as say:
            while not (view := client.images.get(view.image, wait=POLL_SECONDS)).state.settled:
                say(_progress(view) or view.state)
    return view


def _pull(client: Client, image: str) -> ImageView:
    with progress(f"Pulling {image}"):  # With a login, the whole pull is in this call.
        view = client.images.pull(image)
    return settled(client, view)


def obtain(client: Client, image: str) -> str:
    """Pull an image if the tenant lacks it, and return the pinned reference to run it by."""
    if (name := parse_name(image)).registry == BUILTIN:
        return image
    try:
        view = client.images.get(image)
    except Problem as problem:
        if problem.status != HTTPStatus.NOT_FOUND:
            raise
        view = client.images.pull(image) if name.registry == LOCAL else _pull(client, image)
    if view.state is not ImageState.AVAILABLE:
        settled(client, client.images.pull(view.image))  # This retries a pull that the registry failed.
    return view.image if name.movable else image


def _show(view: ImageView, as_json: bool) -> None:
    if as_json:
        print_json(view)
    else:
        print_facts(
            image=view.image,
            names=", ".join(view.names) or None,
            runtime_digest=view.runtime_digest,
            source=view.source,
            size=size(view.size_bytes),
            state=view.state,
            reason=view.state_reason,
            progress=_progress(view),
        )
    if view.state is ImageState.PROVISIONING_FAILED:
        raise typer.Exit(1)


@app.command()
def pull(
    image: Annotated[str, typer.Argument(help="NAME:TAG or NAME@sha256:…")], as_json: Json = False
) -> None:
    """Pull an image. A tag then means that image until you pull it again. Exit 1 if it cannot be provisioned."""
    with private.connect() as client:
        _show(_pull(client, image), as_json)


@app.command()
def login(
    registry: Registry,
    username: Annotated[str, typer.Option("--username", "-u")],
    password_stdin: Annotated[
        bool,
        typer.Option(
            "--password-stdin", help="Accepted as in Docker. The password is always read from stdin."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Save a registry login for your pulls and pushes. The password or token is read from stdin."""
    host = parse_registry(registry)
    try:
        password = decode_text(read_value(f"Password of {username} at {host}"))
    except Unreadable as error:
        raise invalid("password", str(error)) from None
    with private.connect() as client:
        kept = client.images.login(host, username, password)
    print_json(kept) if as_json else print(f"Logged in to {kept.registry}")


@app.command()
def logout(registry: Registry, as_json: Json = False) -> None:
    """Forget a login. The images that it pulled stay."""
    with private.connect() as client:
        gone = client.images.logout(parse_registry(registry))
    print_json(gone) if as_json else print(f"Logged out of {gone.registry}")


@app.command()
def status(image: Image, as_json: Json = False) -> None:
    """Show an image's state. Exit 1 if its provisioning failed."""
    with private.connect() as client:
        _show(client.images.get(image), as_json)


@app.command("list")
def list_(limit: Limit = 100, as_json: Json = False) -> None:
    """List your images, newest first."""
    with private.connect() as client:
        print_list(
            client.images.list,
            limit,
            as_json,
            image=lambda view: view.image,
            source=lambda view: view.source,
            state=lambda view: view.state,
            size=lambda view: size(view.size_bytes),
            created=lambda view: moment(view.created_at),
            names=lambda view: ",".join(view.names) or None,
        )


@app.command()
def export(
    image: Image,
    file: Annotated[Path, typer.Argument(help="The OCI archive to write; - is stdout.")],
    as_json: Json = False,
) -> None:
    """Write an image as an OCI archive, which `podman load` reads."""
    if str(file) == "-" and (as_json or sys.stdout.isatty()):
        raise Problem(400, "invalid_request", "An archive cannot share stdout with a terminal or --json.")
    with private.connect() as client:
        view = client.images.get(image)
        pieces = client.images.export(view.image)
        if str(file) == "-":
            sys.stdout.buffer.writelines(pieces)
            return
        # An existing file stays until the new one is complete. A device or a pipe is written in place.
        file = file.resolve() if file.is_file() else file
        draft = file if file.exists() and not file.is_file() else file.with_name(f"{file.name}.partial")
        try:
            with draft.open("wb") as output:
                output.writelines(pieces)
            if draft != file:
                draft.replace(file)
        finally:
            if draft != file:
                draft.unlink(missing_ok=True)
    if as_json:
        print_json({"image": view.image, "file": file})


@app.command()
def remove(image: Image, as_json: Json = False) -> None:
    """Remove one of your images, unless a contract or a harness uses it.

    If the image has several tags and you name one, only that tag is removed.
    """
    with private.connect() as client:
        view = client.images.remove(image)
    print_json(view) if as_json else print(f"Removed {view.image if is_digest(image) else image}")


@app.command()
def retry(image: Image, as_json: Json = False) -> None:
    """Provision a failed image again, for every tenant that uses it. This needs an operator's token."""
    with private.connect() as client:
        retried = client.images.retry(image)
    print_json(retried) if as_json else print(f"{retried.runtime_digest} is {retried.state}")

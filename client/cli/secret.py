"""`pinfold secret`."""

import codecs
import getpass
import sys

import typer

from pinfold.cli import private, terminal
from pinfold.cli.terminal import Json, Limit, moment
from pinfold.protocols.api.secrets import MAX_SECRET_BYTES, MAX_SECRETS, command_to_set
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text

app = typer.Typer()


def value_of(data: bytes) -> bytes:
    """Strip the line ending and byte order mark from one line of text. Leave other data, such as a key, as it is."""
    marked = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        line = (decode_text(data) if marked else data.decode()).rstrip("\r\n")
    except (Unreadable, UnicodeDecodeError):
        return data
    return line.encode() if line.isprintable() else data


def read_value(prompt: str) -> bytes:
    """Read a secret from stdin. It is not an argument, since other users of the host can see those."""
    if sys.stdin.isatty():
        try:
            return getpass.getpass(f"{terminal.one_line(prompt)}: ").encode()
        except EOFError:
            return b""
    if len(data := sys.stdin.buffer.read(MAX_SECRET_BYTES + 1)) > MAX_SECRET_BYTES:
        raise Problem(413, "too_large", f"A secret may hold {MAX_SECRET_BYTES} bytes, and stdin has more.")
    return value_of(data)


@app.command("set")
def set_secret(name: str, as_json: Json = False) -> None:
    """Set a secret from stdin. A single line loses its line ending; anything else is kept exactly."""
    value = read_value(f"Value of {name}")
    with private.connect() as client:
        made = client.secrets.set(name, value)
    terminal.show(made, as_json, set=made.name)


@app.command("list")
def list_secrets(limit: Limit = MAX_SECRETS, as_json: Json = False) -> None:
    """List the names of secrets and registry logins."""
    with private.connect() as client:
        terminal.print_list(
            client.secrets.list,
            limit,
            as_json,
            name=lambda s: s.name,
            whose=lambda s: s.person or "the tenant's",
            updated=lambda s: moment(s.updated_at),
            state=lambda s: "usable" if s.usable else f"its key is gone: run `{command_to_set(s.name)}`",
        )


@app.command()
def remove(name: str, as_json: Json = False) -> None:
    """Remove a secret."""
    with private.connect() as client:
        gone = client.secrets.remove(name)
    terminal.show(gone, as_json, removed=gone.name)

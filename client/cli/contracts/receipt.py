"""`pinfold receipt`."""

import hashlib
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ValidationError

from pinfold.cli import terminal
from pinfold.cli.terminal import Json
from pinfold.client import Client
from pinfold.protocols import signatures
from pinfold.protocols.api.host import Signed
from pinfold.protocols.problems import Problem, invalid
from pinfold.protocols.text import Unreadable, decode_text, parse_json
from pinfold.protocols.tfp import receipts

app = typer.Typer()

MAX_KEY_FILE_BYTES = 4096

Key = Annotated[
    str | None,
    typer.Option(
        metavar="KEY-OR-FILE",
        help="The public key from `pinfold receipt key`. By default, the daemon is asked for it.",
    ),
]


@app.command()
def get(
    name: Annotated[str, typer.Argument(metavar="RUN-OR-VERIFICATION")],
    stage: Annotated[
        str | None, typer.Option(help="Which stage of a verification. By default, the last that ran.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a check's receipt, which is always JSON."""
    with Client() as client:
        if not name.startswith("vrn_"):
            return terminal.print_json(client.verifications.run_receipt(name))
        ran = [
            each.stage_key for each in client.verifications.get(name).stages if each.run_id and each.result
        ]
        if not (stage or ran):
            raise Problem(409, "no_verdict", "No sandbox stage of that verification has a verdict.")
        terminal.print_json(client.verifications.receipt(name, stage or ran[-1]))


@app.command()
def key(as_json: Json = False) -> None:
    """Print the daemon's public key. Whoever checks receipts needs it from a source that they trust."""
    with Client() as client:
        found = client.host.signing_key()
    terminal.print_json(found) if as_json else print(found.public_key)


def public_key(given: str | None) -> str:
    """Return the public key that `--key` gives, directly or in a file. Without `--key`, ask the daemon."""
    if given is None:
        try:
            with Client() as client:
                return client.host.signing_key().public_key
        except Problem as problem:
            raise invalid("--key", f"is needed, because no daemon gave its key. {problem.detail}") from None
    if signatures.is_public_key(given.strip()):
        return given.strip()
    try:
        with open(given, "rb") as file:
            found = decode_text(file.read(MAX_KEY_FILE_BYTES)).strip()
    except OSError as error:
        fault = f"is neither a key nor a file that can be read ({error.strerror})"
    except Unreadable as error:
        fault = str(error)
    else:
        if signatures.is_public_key(found):
            return found
        fault = "holds no key, or more than the key"
    raise invalid("--key", f"{given!r} {fault}; give the one line that `pinfold receipt key` prints")


def _checked(signed: Signed, public_key: str, files: list[Path]) -> dict[str, Any]:
    payload = signatures.verify(signed, receipts.TYPE, public_key)
    for path in files:
        with path.open("rb") as file:
            if not receipts.covers(payload, f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"):
                raise signatures.Forged(f"{path} is none of its inputs")
    return payload


@app.command()
def verify(
    receipt: Path,
    key: Key = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="Also check that this file was one of the inputs.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a receipt's signature. With --key, this needs no daemon."""
    try:
        signed = Signed.model_validate(parse_json(receipt.read_bytes()))
    except Unreadable as fault:
        raise invalid(str(receipt), f"the receipt {fault}") from None
    except ValidationError:
        raise invalid(str(receipt), "is not a receipt; `pinfold receipt get` prints one") from None
    try:
        payload = _checked(signed, public_key(key), file or [])
    except signatures.Forged as fault:
        reason = f"The receipt does not hold: {fault}."
        terminal.print_json({"valid": False, "reason": reason}) if as_json else print(terminal.safe(reason))
        raise typer.Exit(1) from None
    if as_json:
        return terminal.print_json({"valid": True, "payload": payload})
    shown = ("run_id", "stage_key", "implementation", "runtime_digest", "result", "score", "reason")
    terminal.print_facts(signature="valid", **{name: payload.get(name) for name in shown})

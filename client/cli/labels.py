"""The `--label` and `--person` flags, which tag and filter work."""

from typing import Annotated

import typer

from pinfold.protocols.api import labels
from pinfold.protocols.problems import invalid

Label = Annotated[
    list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="A label. It may be repeated.")
]
Person = Annotated[str | None, typer.Option(help="Show only the work that this person's tokens opened.")]


def parse(flags: list[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for flag in flags or ():
        try:
            key, value = labels.split(flag)
        except ValueError as error:
            raise invalid("--label", f"{flag!r} {error}") from None
        if found.setdefault(key, value) != value:
            raise invalid("--label", f"{key!r} is given two values, and a key has only one")
    return found

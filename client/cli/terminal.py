"""Prints for commands.

Results go to stdout and all else to stderr. Control characters in untrusted text are escaped.
"""

import json
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer
from pydantic import BaseModel, ValidationError

from pinfold.protocols.api.pages import MAX_PAGE, Page
from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import field_errors, refusal

T = TypeVar("T")

Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Limit = Annotated[int, typer.Option(min=1, help="The most rows to show.")]

# Control characters, halves of surrogate pairs, and the marks that reorder or break a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: object) -> str:
    """Escape every character that could control a terminal. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text).replace("\r\n", "\n"))


def one_line(value: object) -> str:
    return "-" if value is None else safe(value).replace("\n", "\\n").replace("\t", " ")


def note(text: str) -> None:
    print(safe(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    def plain(item: object) -> object:
        return item.model_dump(mode="json", by_alias=True) if isinstance(item, BaseModel) else str(item)

    print(json.dumps(value, indent=2, default=plain), flush=True)


def table_lines(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Plain columns that are never cut or wrapped, so that an id can be copied from them."""
    from rich.cells import cell_len

    cells = [[one_line(value) for value in row] for row in ([headings] if headings else []) + list(rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [c + " " * (width - cell_len(c)) for c, width in zip(row, widths, strict=True)] for row in cells
    )
    return ["  ".join(row).rstrip() for row in padded]


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print("\n".join(table_lines([heading.upper() for heading in headings], rows)), flush=True)


def print_facts(**facts: object) -> None:
    """Print each name and value on a line. Values that are None are left out."""
    print_table((), [(name.replace("_", " "), value) for name, value in facts.items() if value is not None])


def show(value: object, as_json: bool, /, **facts: object) -> None:
    """Print `value` as JSON if `as_json` is set, and otherwise print `facts`."""
    if as_json:
        print_json(value)
    else:
        print_facts(**facts)


def print_list(
    fetch: Callable[..., Page[T]], limit: int, as_json: bool, **columns: Callable[[T], object]
) -> None:
    """Up to `limit` items from a client's `list` method, as a table or as `{"items": […]}`."""
    items: list[T] = []
    cursor = None
    while len(items) < limit and (cursor or not items):
        page = fetch(cursor=cursor, limit=min(MAX_PAGE, limit - len(items)))
        items += page.items
        if (cursor := page.next_cursor) is None:
            break
    if as_json:
        return print_json({"items": items, "next_cursor": cursor})
    print_table(
        [name.replace("_", " ") for name in columns], ([get(i) for get in columns.values()] for i in items)
    )
    if cursor:
        note("There are more. Raise --limit to see them.")


def size(count: float) -> str:
    for unit in ("B", "KB", "MB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GB"


def moment(time: str | None) -> str | None:
    """Shorten a timestamp to whole seconds."""
    return time and time[:19] + "Z"


@contextmanager
def progress(text: str) -> Iterator[Callable[[str], None]]:
    """Say what a long wait is for. A terminal gets one live line; a log gets a line when the text changes."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(one_line(text))) as status:
            yield lambda update: status.update(Text(one_line(update)))
        return
    said = [text]

    def say(update: str) -> None:
        if update != said[0]:
            said[0] = update
            note(update)

    note(text)
    yield say


def report_failure(error: BaseException) -> None:
    error = first_error(error)
    if isinstance(error, ValidationError):
        error = refusal(field_errors(error))
    elif isinstance(error, OSError):
        error = Problem(
            400, "os_error", f"{error.filename}: {error.strerror}." if error.filename else str(error)
        )
    if not isinstance(error, Problem):
        note("".join(traceback.format_exception(error)))
    elif "--json" in sys.argv[: sys.argv.index("--") if "--" in sys.argv else None]:
        print(json.dumps({"code": error.code, "detail": error.detail}), file=sys.stderr)
    else:
        note(f"pinfold: {error.detail}")

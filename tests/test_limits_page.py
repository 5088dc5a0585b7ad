"""Each row of docs/limits.md gives the figure that the code has.

A row with a setting is compared with its default. `limit_sources.toml` names the constant of every other row.
"""

import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
from pydantic import BaseModel

from pinfold.daemon.config import Config

CHECKOUT = Path(__file__).parents[1]
SIZES = {"bytes": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30}
TIMES = {
    "ms": Fraction(1, 1000),
    "s": 1,
    "minutes": 60,
    "hour": 3600,
    "hours": 3600,
    "day": 86400,
    "days": 86400,
}
COUNTS = dict.fromkeys(("", "characters", "levels", "vCPU", "a second", "times", "times the floor"), 1)
UNITS = SIZES | TIMES | COUNTS | {"%": Fraction(1, 100)}
#: The last word of a name says what unit its value is in.
UNIT_OF_WORD = {"bytes": "bytes", "mb": "MB", "gb": "GB", "seconds": "s", "days": "days", "characters": ""}
#: Code, link targets, HTTP statuses and exit statuses. Their digits are no limits.
NOT_FIGURES = re.compile(r"`[^`]*`|\]\([^)]*\)|\([45]\d\d\)|Exit status \d")


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Row:
    section: str
    what: str
    limit: str
    setting: str
    beyond: str


def read_rows(page: str) -> Iterator[Row]:
    headings, columns = [], []
    for line in page.splitlines():
        if heading := re.fullmatch(r"#(#+) (.+)", line):
            headings[len(heading[1]) - 1 :] = [heading[2]]
        if not line.startswith("|"):
            columns = []
        elif not line.startswith("|---"):
            cells = [cell.strip() for cell in line.strip("|").split("|")]
            if columns:
                row = dict(zip(columns, cells, strict=True))
                setting = row.get("Setting", "").strip("`")
                yield Row(": ".join(headings), row["What"], row["Limit"], setting, row["Beyond it"])
            else:
                columns = cells


def _model_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def default_of(setting: str):
    """A `*` stands for a name that the operator chooses, as in `shapes.*.pids`."""
    model = Config
    for key in setting.replace(".*.", ".").split("."):
        if model is None or (field := model.model_fields.get(key)) is None:
            raise Mismatch(f"the config has no key {setting}")
        model = _model_in(field.annotation)
    return field.default


def constant(file: str, name: str, key: str | None = None):
    """Programs that run in a guest cannot be imported here, so they are read as text, like C and JavaScript."""
    if file.endswith(".py") and "/guest/" not in file:
        module = "pinfold." + file.removeprefix("client/").removesuffix(".py").replace("/", ".")
        value = getattr(import_module(module), name, None)
    else:
        found = re.search(rf"\b{name} = ([\d_]+) ?[;,}}\n]", (CHECKOUT / file).read_text())
        value = found and int(found[1])
    if value is None:
        raise Mismatch(f"{file} has no constant {name}")
    return value if key is None else value[key]


def compare(limit: str, name: str, value: float) -> None:
    figure = re.fullmatch(r"([\d,.]+) ?(.*)", limit)
    if not figure or figure[2] not in UNITS:
        raise Mismatch(f"{limit!r} is not one figure with a known unit")
    unit = UNIT_OF_WORD.get(re.split(r"[_. ]", name)[-1].lower())
    if unit is not None and not any(unit in kind and figure[2] in kind for kind in (SIZES, TIMES, COUNTS)):
        raise Mismatch(f"{limit!r} is in the wrong unit for {name}")
    if Fraction(figure[1].replace(",", "")) * UNITS[figure[2]] != Fraction(str(value)) * UNITS[unit or ""]:
        raise Mismatch(f"the page says {limit}, but {name} is {value:,}")


def check(row: Row, source: str | None) -> None:
    if re.search(r"\d", NOT_FIGURES.sub("", f"{row.what} {row.beyond}")):
        raise Mismatch("it has a figure outside its Limit cell; give that a row of its own")
    if row.setting and (default := default_of(row.setting)) is not None:
        compare(row.limit, row.setting, default)
    elif source:
        compare(row.limit, source, constant(*source.split()))
    elif not row.setting:
        raise Mismatch("it has no source; name its constant in tests/limit_sources.toml")
    elif row.limit != "None":
        raise Mismatch(f"the page says {row.limit}, but {row.setting} has no default")


ROWS = list(read_rows((CHECKOUT / "docs/limits.md").read_text()))
SOURCES = {
    (section, what): source
    for section, table in tomllib.loads(Path(__file__).with_name("limit_sources.toml").read_text()).items()
    for what, source in table.items()
}


def test_every_row_gives_the_codes_figure():
    faults = []
    for row in ROWS:
        try:
            check(row, SOURCES.get((row.section, row.what)))
        except Mismatch as fault:
            faults.append(f"{row.section}: {row.what}: {fault}")
    assert not faults, "\n".join(faults)


def test_every_source_has_its_row():
    assert SOURCES.keys() - {(row.section, row.what) for row in ROWS} == set()


def test_no_two_rows_of_a_section_have_one_name():
    names = [(row.section, row.what) for row in ROWS]
    assert [name for name in names if names.count(name) > 1] == []


BODY = "daemon/http/app.py MAX_JSON_BYTES"


@pytest.mark.parametrize(
    ("line", "source", "fault"),
    [
        ("| A body | 16 MB | | Refused |", None, "has no source"),
        ("| A body | 17 MB | | Refused |", BODY, "the page says 17 MB"),
        ("| A body | 16 KB | | Refused |", BODY, "the page says 16 KB"),
        ("| A body | 16,777,216 s | | Refused |", BODY, "wrong unit"),
        ("| A body | 16 MB; 100 levels | | Refused |", BODY, "not one figure"),
        ("| A body of 100 levels | 16 MB | | Refused |", BODY, "outside its Limit cell"),
        ("| A body | 16 MB | | Refused |", "daemon/http/app.py MAX_BODY", "has no constant"),
        ("| Rows | 26 | | Paged |", "daemon/areas/console/static/controls.js PAGE_ROWS", "the page says 26"),
        ("| An upload | 10,240 MB | `quotas.max_upload_mb` | Refused |", None, "has no key"),
        ("| An upload | 10,240 MB | `quotas.max_stored_mb` | Refused |", None, "the page says 10,240 MB"),
        ("| An upload | None | `quotas.max_blob_mb` | Refused |", None, "not one figure"),
        ("| Tokens | 5 | `budgets.session_tokens` | Refused |", None, "has no default"),
    ],
)
def test_a_wrong_row_is_found(line, source, fault):
    (row,) = read_rows(f"| What | Limit | Setting | Beyond it |\n|---|---|---|---|\n{line}")
    with pytest.raises(Mismatch, match=fault):
        check(row, source)

"""The two bases of every model, and the field types that many of them share."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainSerializer

MAX_NAME_CHARACTERS = 64
MAX_FILENAME_BYTES = 255
MAX_PATH_BYTES = 1024
MAX_PATH_DEPTH = 64


class Model(BaseModel):
    """Something a user wrote. An unknown key is a mistake, so it is refused."""

    # Schemas are built on first use, which keeps the command line's start short.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Reply(BaseModel):
    """Something the daemon wrote. An unknown key comes from a newer daemon, so it is ignored."""

    model_config = ConfigDict(extra="ignore", frozen=True, defer_build=True)


def timestamp(moment: datetime) -> str:
    """RFC 3339 in UTC with microseconds. Fixed width, so the text sorts as the times do."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def check_filename(name: str) -> str:
    if name in ("", ".", "..") or "/" in name or "\\" in name:
        raise ValueError("must be a plain name, not a path; leave out any folders")
    if any(ord(character) < 0x20 or character == "\x7f" for character in name):
        raise ValueError("must not hold control characters")
    if len(name.encode()) > MAX_FILENAME_BYTES:
        raise ValueError(f"must be at most {MAX_FILENAME_BYTES} bytes in UTF-8")
    return name


def check_path(path: str) -> str:
    """Check a relative path, and return it without `./` or doubled slashes."""
    names = [name for name in path.split("/") if name not in ("", ".")]
    if path.startswith("/") or ".." in names:
        raise ValueError("leaves its folder; use a relative path without '..'")
    if "\\" in path:
        raise ValueError("must not hold a backslash; put / between folders")
    if not names:
        raise ValueError("must name a file, such as src/main.c")
    if len(path.encode()) > MAX_PATH_BYTES or len(names) > MAX_PATH_DEPTH:
        raise ValueError(f"must be at most {MAX_PATH_BYTES} bytes long, and {MAX_PATH_DEPTH} names deep")
    return "/".join(map(check_filename, names))


def _check_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not hold a NUL character, which no program can receive")
    return text


def _whole_if_possible(number: float) -> int | float:
    return int(number) if number == int(number) else number


#: The rule of each pattern that `name_field` has made, in words.
NAME_RULES: dict[str, str] = {}


def name_field(marks: str, most: int) -> Any:
    """The field of a name of up to `most` letters, digits and `marks`. A hyphen comes last among the marks."""
    pattern = rf"^[A-Za-z0-9][A-Za-z0-9{marks}]{{0,{most - 1}}}$"
    NAME_RULES[pattern] = f"up to {most} letters, digits and {' '.join(marks)} with a letter or digit first"
    return Field(pattern=pattern)


Digest = Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")]
#: A name that a user gives to a tenant, contract, profile or agent.
Name = Annotated[str, name_field("._-", MAX_NAME_CHARACTERS)]
#: One component of a path. Spaces and any script are fine.
Filename = Annotated[str, AfterValidator(check_filename)]
#: A path beneath a folder.
RelativePath = Annotated[str, AfterValidator(check_path)]
#: A command-line argument or the value of an environment variable.
Argument = Annotated[str, AfterValidator(_check_argument)]
#: Written as `120`, not `120.0`, for readers that expect an integer.
Number = Annotated[float, PlainSerializer(_whole_if_possible)]
#: A time in the format of `timestamp`.
Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]

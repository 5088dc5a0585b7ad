"""Finds the images that a Dockerfile names, and swaps them. Everything else is buildah's to read.

Nothing rests on this being complete: buildah may pull nothing, so a name that is missed fails its step.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text

MAX_DOCKERFILE_BYTES = 1024 * 1024
MAX_IMAGES = 64
#: Values are limited because each line can double an argument's length.
MAX_VALUE_LENGTH = 4096
#: The limit for all expanded values together, since each of many short words can name a long value.
MAX_EXPANDED_LENGTH = 4 * MAX_DOCKERFILE_BYTES

_DIRECTIVE = re.compile(r"#\s*(\w+)\s*=\s*(\S+)\s*")
_HEREDOC = re.compile(r"\d*<<-?([^<]+)")
_TAKES_HEREDOCS = re.compile(r"\s*(?:ONBUILD\s+)?(?:RUN|COPY|ADD)\s", re.IGNORECASE)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:(:?[-+])((?:[^{}$]|\$\w|\$\{\w+\})*+))?\}")
_FLAGS = re.compile(r"\s*\S+(?:\s+--\S+)*")
_SOURCE = re.compile(r"(\s--from=)(\S+)|(\s--mount=(?:\S*,)?from=)([^\s,]+)")


def decode(data: bytes) -> str:
    try:
        text = decode_text(data)
    except Unreadable as error:
        raise Problem(422, "invalid_dockerfile", f"The Dockerfile {error}.") from None
    return text if "\n" in text else text.replace("\r", "\n")


def _refusal(line: int, message: str) -> Problem:
    return Problem(422, "invalid_dockerfile", f"Line {line} of the Dockerfile {message}")


class Instruction(NamedTuple):
    #: The index of its first line, and of the line after its last.
    start: int
    end: int
    #: The instruction, joined into one line.
    text: str
    has_heredoc: bool


def _terminators(text: str) -> list[str]:
    if "<<" not in text or not _TAKES_HEREDOCS.match(text):
        return []
    words = _WORD.findall(re.sub(r"(?<!\S)(\d*<<-?)\s+", r"\1", text))
    return [re.sub(r"""["'\\]""", "", found[1]) for word in words if (found := _HEREDOC.fullmatch(word))]


def _instructions(lines: list[str]) -> Iterator[Instruction]:
    escape = "\\"
    for line in lines:
        if not (directive := _DIRECTIVE.fullmatch(line)):
            break
        if directive[1].lower() == "escape":
            escape = directive[2]
    last_seen = {line.strip(): number for number, line in enumerate(lines)}
    start, number, pieces = 0, 0, list[str]()
    while number < len(lines):
        line, number = lines[number].rstrip(" \t"), number + 1
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        start = start if pieces else number - 1
        pieces.append(line.removesuffix(escape))
        if line.endswith(escape):
            continue
        text, pieces, end = "".join(pieces), [], number
        # Skip a here-document's lines. They are data, and lines of Python often begin with `from`.
        for word in _terminators(text):
            if last_seen.get(word, -1) >= number:
                while lines[number].strip() != word:
                    number += 1
                number += 1
        yield Instruction(start, end, text, number > end)


def _expand(word: str, values: Mapping[str, str]) -> str:
    room = MAX_VALUE_LENGTH

    def value_of(match: re.Match[str]) -> str:
        nonlocal room
        name, operator = match[1] or match[2], match[3]
        value = values.get(name, "")
        if operator:
            is_set = bool(value) if operator.startswith(":") else name in values
            if is_set == operator.endswith("+"):
                value = _expand(match[4], values)
        value = value[:room]
        room -= len(value)
        return value

    return _VARIABLE.sub(value_of, re.sub("[\"']", "", word[:MAX_VALUE_LENGTH]))


class _Reader:
    def __init__(self, given: Mapping[str, str], architecture: str, swap: Callable[[str], str]) -> None:
        self._given, self._swap = given, swap
        self._platform = f"linux/{architecture}"
        facts = {"PLATFORM": self._platform, "OS": "linux", "ARCH": architecture}
        self._heading = {side + key: value for side in ("BUILD", "TARGET") for key, value in facts.items()}
        self._scope = self._heading
        #: The number of each stage by its name, and the numbers of the stages that each one uses.
        self.stages: dict[str, int] = {}
        self.uses: list[set[int]] = []
        self._expanded = 0

    def read(self, line: int, text: str) -> str:
        keyword = next(iter(text.split(maxsplit=1)), "").upper()
        if keyword == "ARG":
            self._declare(line, _WORD.findall(text)[1:])
        elif keyword == "FROM":
            return self._begin_stage(line, text.split()[1:])
        elif keyword in ("COPY", "RUN") and (flags := _FLAGS.match(text)):
            swapped = _SOURCE.sub(lambda m: (m[1] or m[3]) + self._image(line, m[2] or m[4]), flags[0])
            return swapped + text[flags.end() :]
        return text

    def _value(self, line: int, word: str) -> str:
        value = _expand(word, self._scope)
        self._expanded += len(value)
        if self._expanded > MAX_EXPANDED_LENGTH:
            raise _refusal(line, f"takes its arguments past {MAX_EXPANDED_LENGTH} characters. Shorten them.")
        return value

    def _declare(self, line: int, words: list[str]) -> None:
        for word in words:
            name, has_default, default = word.partition("=")
            if name in self._given:
                self._scope[name] = self._given[name]
            elif has_default:
                self._scope[name] = self._value(line, default)
            elif name in self._heading:
                self._scope[name] = self._heading[name]

    def _begin_stage(self, line: int, words: list[str]) -> str:
        self._scope = self._heading
        if words and words[0].startswith("--platform="):
            wanted = self._value(line, words.pop(0).partition("=")[2])
            if wanted and not f"{wanted}/".startswith(f"{self._platform}/"):
                raise _refusal(line, f"asks for {wanted[:50]!r}, and this host builds {self._platform}.")
        if len(words) != 1 and (len(words) != 3 or words[1].upper() != "AS"):
            raise _refusal(line, "must read FROM IMAGE, or FROM IMAGE AS NAME.")
        self.uses.append(set())
        image = self._image(line, words[0])
        self.stages |= {name.lower(): len(self.uses) - 1 for name in (*words[2:], str(len(self.uses) - 1))}
        self._scope = {}
        return " ".join(["FROM", image, *words[1:]])

    def _image(self, line: int, word: str) -> str:
        if not (name := self._value(line, word)):
            raise _refusal(line, f"names no image: {word[:100]} is empty. Give that ARG a value.")
        if name.lower() in self.stages:
            self.uses[-1].add(self.stages[name.lower()])
            return name
        return name if name.isdigit() or name.lower() == "scratch" else self._swap(name)


def swap_images(
    text: str, arguments: Mapping[str, str], architecture: str, swap: Callable[[str], str]
) -> str:
    """The Dockerfile with `swap(name)` for each image in FROM, `COPY --from` and `RUN --mount`."""
    lines = text.replace("\r\n", "\n").split("\n")
    reader = _Reader(arguments, architecture, swap)
    result = list(lines)
    for start, end, instruction, _ in _instructions(lines):
        if (changed := reader.read(start + 1, instruction)) != instruction:
            # Blank lines keep the line numbers in buildah's messages right.
            result[start:end] = [""] * (end - start - 1) + [changed]
    if not reader.uses:
        raise Problem(422, "invalid_dockerfile", "The Dockerfile has no FROM line. Begin it with one.")
    return "\n".join(result)


def images(text: str, arguments: Mapping[str, str], architecture: str) -> list[str]:
    found: dict[str, str] = {}
    swap_images(text, arguments, architecture, lambda name: found.setdefault(name, name))
    if len(found) > MAX_IMAGES:
        raise Problem(422, "invalid_dockerfile", f"The Dockerfile names more than {MAX_IMAGES} images.")
    return list(found)


def instructions(
    text: str, arguments: Mapping[str, str], architecture: str, target: str | None
) -> list[tuple[Instruction, bool]]:
    """Return each instruction, with whether a build of `target` runs it."""
    reader, found = _Reader(arguments, architecture, str), []
    for instruction in _instructions(text.replace("\r\n", "\n").split("\n")):
        reader.read(instruction.start + 1, instruction.text)
        found.append((instruction, len(reader.uses) - 1))
    needed = {reader.stages.get((target or "").lower(), len(reader.uses) - 1)}
    for stage in reversed(range(len(reader.uses))):
        if stage in needed:
            needed |= reader.uses[stage]
    return [(instruction, stage in needed) for instruction, stage in found]

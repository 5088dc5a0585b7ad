"""The Dockerfile syntax that only newer versions of buildah have. Older ones fail late, and name something else."""

import re
from collections.abc import Iterable, Iterator

from pinfold.protocols.builds.dockerfile import Instruction
from pinfold.protocols.problems import Problem

_VERSION = re.compile(r"version ((\d+)\.(\d+)\S*)")
#: Before this version, a step that binds files can be taken from the cache though they have changed.
_WATCHES_BINDS = (1, 44)
_BIND = "a bind mount"
_HEREDOC = "a here-document (<<)"
_SECRET_VARIABLE = "a secret mount with env="
_BARE_REQUIRED = "a secret mount with `required` in place of `required=true`"
#: The first version that has each feature, from buildah's change log.
_SINCE = {
    # 1.33 reads them, but expands a script's variables itself, and takes a changed one from the cache.
    _HEREDOC: (1, 36),
    _BARE_REQUIRED: (1, 31),
    _SECRET_VARIABLE: (1, 44),
    "ADD --checksum": (1, 33),
    "ADD --exclude": (1, 38),
    "ADD --link": (1, 41),
    "COPY --exclude": (1, 38),
    "COPY --link": (1, 41),
    "COPY --parents": (1, 40),
    "HEALTHCHECK --start-interval": (1, 37),
    "RUN --network": (1, 30),
}


def _flags(text: str) -> Iterator[str]:
    keyword, *words = text.split() or [""]
    for word in words:
        if not word.startswith("--"):
            return
        flag, _, value = word.partition("=")
        yield f"{keyword.upper()} {flag}"
        options = value.split(",")
        if flag == "--mount" and all(
            option == "type=bind" for option in options if option.startswith("type=")
        ):
            yield _BIND
        if flag == "--mount" and "type=secret" in options:
            if "required" in options:
                yield _BARE_REQUIRED
            if any(option.startswith("env=") for option in options):
                yield _SECRET_VARIABLE


def check(instructions: Iterable[tuple[Instruction, bool]], buildah: str) -> None:
    """Refuse syntax that this version of buildah lacks. `buildah` is what its `--version` printed."""
    if not (version := _VERSION.search(buildah)):
        return
    used: dict[str, int] = {}
    for instruction, is_built in instructions:
        # The whole file is parsed first, but flags are read only in the stages that are built.
        for feature in [_HEREDOC] * instruction.has_heredoc + list(_flags(instruction.text)) * is_built:
            used.setdefault(feature, instruction.start + 1)
    lacking = [name for name in used if _SINCE.get(name, (0, 0)) > (int(version[2]), int(version[3]))]
    if lacking:
        needs = "; ".join(
            f"line {used[name]} uses {name}, which needs buildah {'.'.join(map(str, _SINCE[name]))}"
            for name in lacking
        )
        raise Problem(
            422,
            "buildah_too_old",
            f"This host has buildah {version[1]}, and in the Dockerfile {needs}. "
            "Do without that, or ask the operator to name a newer one in [builds] buildah.",
        )


def cache_is_safe(instructions: Iterable[tuple[Instruction, bool]], buildah: str) -> bool:
    version = _VERSION.search(buildah)
    if version and (int(version[2]), int(version[3])) >= _WATCHES_BINDS:
        return True
    return not any(is_built and _BIND in _flags(instruction.text) for instruction, is_built in instructions)

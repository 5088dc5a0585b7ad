"""The builtin checkers and their libraries, copied to a folder that sandboxes mount read-only.

`builtin:python` holds no site-packages, so the JSON Schema builtin brings the daemon's own copies.
"""

import compileall
import hashlib
import importlib.util
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

GUEST_PATH = "/checker"
PACKAGE = "pinfold.daemon.areas.checks.builtins"

_MODULES = (
    PACKAGE,
    "pinfold.protocols.schemas",
    "pinfold.protocols.tfp.dimacs",
    "attr",
    "attrs",
    "jsonschema",
    "jsonschema_specifications",
    "referencing",
    "rpds",
    "typing_extensions",
)
_LEFT_OUT = {"__pycache__", "tests", "benchmarks"}


def _sources() -> Iterator[tuple[Path, Path]]:
    """Each file's place in the bundle, and where it is on the host."""
    for module in _MODULES:
        spec = importlib.util.find_spec(module)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"{module} is not installed; install Pinfold again")
        place = Path(*module.split("."))
        if not spec.submodule_search_locations:
            yield place.with_suffix(".py"), Path(spec.origin)
            continue
        folder = Path(spec.origin).parent
        for path in sorted(folder.rglob("*")):
            if path.is_file() and _LEFT_OUT.isdisjoint(path.relative_to(folder).parts):
                yield place / path.relative_to(folder), path


def assemble(cache: Path) -> Path:
    """The bundle, made if it is not in `cache`. Its name is the hash of its content. Blocks."""
    files = {place: source.read_bytes() for place, source in _sources()}
    digest = hashlib.sha256()
    for place, content in files.items():
        digest.update(f"{place}\0{len(content)}\0".encode() + content)
    bundle = cache / digest.hexdigest()
    if bundle.exists():
        return bundle
    shutil.rmtree(cache, ignore_errors=True)
    cache.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=cache))
    for place, content in files.items():
        (draft / place).parent.mkdir(parents=True, exist_ok=True)
        (draft / place).write_bytes(content)
    compileall.compile_dir(draft, ddir=GUEST_PATH, quiet=2)
    for path in [draft, *draft.rglob("*")]:
        path.chmod(0o755)
    return draft.rename(bundle)

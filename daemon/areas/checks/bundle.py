"""The builtin checkers and their libraries, as a folder of each worker's cache that sandboxes mount read-only.

`builtin:python` holds no site-packages, so the JSON Schema builtin brings the daemon's own copies.
"""

import compileall
import hashlib
import importlib.util
import io
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from py_compile import PycInvalidationMode

import trio

from pinfold.daemon.workers.registry import Registry
from pinfold.isolation.files import trees
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.keyed import ByKey
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.interface import Worker
from pinfold.protocols.worker.specs import CacheKey, CacheLimits

GUEST_PATH = "/checker"
PACKAGE = "pinfold.daemon.areas.checks.builtins"

MAX_BYTES = 32 * MB
MAX_IDLE_SECONDS = 7 * 86_400

_GROUP = "builtins"
_MODULES = (
    PACKAGE,
    "pinfold.protocols.decoding",
    "pinfold.protocols.schema_patterns",
    "pinfold.protocols.schemas",
    "pinfold.protocols.tfp.dimacs",
    "attr",
    "attrs",
    "jsonschema",
    "jsonschema_specifications",
    "referencing",
    "regress",
    "rpds",
    "typing_extensions",
)
_LEFT_OUT = {"__pycache__", "tests", "benchmarks"}


def _sources() -> Iterator[tuple[Path, Path]]:
    """Yield each file's path in the bundle, and its path on the host."""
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


def _digest() -> str:
    digest = hashlib.sha256(importlib.util.MAGIC_NUMBER)
    for place, source in _sources():
        content = source.read_bytes()
        digest.update(f"{place}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()


def _pack() -> bytes:
    """Pack the bundle as a tar, with bytecode. A read-only folder would otherwise be compiled in every run."""
    with tempfile.TemporaryDirectory() as name, io.BytesIO() as archive:
        for place, source in _sources():
            (name / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, name / place)
        compileall.compile_dir(
            name, ddir=GUEST_PATH, quiet=2, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH
        )
        trees.pack(Path(name), archive, max_bytes=MAX_BYTES)
        return archive.getvalue()


class Bundle:
    def __init__(self, workers: Registry) -> None:
        self._workers = workers
        self._digest = ""
        self._archive = b""
        self._packing = trio.Lock()
        #: One lock for each worker, so that a slow worker holds up no other.
        self._filling = ByKey[int, trio.Lock](trio.Lock)

    def key(self, tenant: str) -> CacheKey:
        """Return the tenant's cache key. Call `provide` first.

        Guests that share a folder also share its file locks, so each tenant has its own copy.
        """
        return CacheKey(_GROUP, tenant, self._digest)

    async def provide(self, worker: Worker, tenant: str) -> None:
        if self._digest and await worker.has_cache(self.key(tenant)):
            return
        async with self._packing:
            self._digest = self._digest or await in_thread(_digest)
        async with self._filling[id(worker)]:
            if not await worker.has_cache(self.key(tenant)):
                async with self._packing:
                    self._archive = self._archive or await in_thread(_pack)
                await worker.fill_cache(self.key(tenant), self._archive)

    async def sweep(self) -> None:
        await self._workers.trim_caches(_GROUP, CacheLimits(MAX_IDLE_SECONDS))

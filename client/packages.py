"""A verifier package on disk: a folder with `verifier-contract.json` and the files that it names."""

import base64
import hashlib
import json
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.problems import FieldError, Problem
from pinfold.protocols.text import Unreadable, parse_json
from pinfold.protocols.tfp.contract import FILENAME, PackageFile, contract_hash, is_image
from pinfold.protocols.tfp.lint import MAX_SCRIPT_BYTES, lint, named_files, named_schemas, refused

STARTER = Path(__file__).with_name("starter")
#: Files travel inside their request until they add up to this. The rest are uploaded first.
INLINE_BYTES = 4 * 1024 * 1024

Upload = Callable[[IO[bytes]], StoredBlob]


@dataclass(frozen=True, slots=True)
class LocalPackage:
    document: Any
    #: The package's files, keyed by the paths that the contract gives.
    files: dict[str, Path]
    contract_hash: str
    images: list[str]


def _described(path: Path) -> PackageFile:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        return PackageFile(content_hash=f"sha256:{digest}", size_bytes=file.tell())


def _syntax_fault(path: Path) -> str | None:
    try:
        if path.stat().st_size <= MAX_SCRIPT_BYTES:
            compile(path.read_bytes(), path.name, "exec", dont_inherit=True)
    except SyntaxError as error:
        if error.lineno:
            return f"{path.name} is not valid Python on line {error.lineno}: {error.msg}"
        return f"{path.name} is not Python source; save it as UTF-8"
    except ValueError:
        return f"{path.name} is not Python source; save it as UTF-8"
    return None


def read_package(folder: Path) -> LocalPackage:
    """Read and lint a package. Mistakes raise the Problem `invalid_package`, whose `errors` list them all."""
    source = folder if folder.is_file() else folder / FILENAME
    if not source.is_file():
        raise Problem(404, "not_a_package", f"There is no {source}. `pinfold verifier init` makes a package.")
    try:
        document = parse_json(source.read_bytes())
    except Unreadable as fault:
        raise refused([FieldError(field=source.name, message=str(fault))]) from None
    root, files, faults = source.parent.resolve(), {}, []
    for place, name in named_files(document):
        if not (path := root / name).is_file():
            continue
        files[name] = path
        # A link in someone else's package must not make the user upload a file from outside it.
        if not path.resolve().is_relative_to(root):
            faults.append((place, f"{name!r} is a link to outside the package; copy the file in"))
        elif place.endswith("].implementation") and (syntax := _syntax_fault(path)):
            faults.append((place, syntax))
    if schemas := named_schemas(document):
        from pinfold.protocols.schemas import faults as schema_faults  # Slow to import, and seldom needed.

        faults += [(place, message) for place, schema in schemas for message in schema_faults(schema)]
    described = {name: _described(path) for name, path in files.items()}
    contract, findings = lint(document, described)
    if contract is None or faults:
        raise refused(findings + [FieldError(field=place, message=message) for place, message in faults])
    images = {s.implementation for s in contract.stages if s.implementation and is_image(s.implementation)}
    return LocalPackage(document, files, contract_hash(contract, described), sorted(images))


def contents(files: dict[str, Path], upload: Upload) -> dict[str, dict[str, str]]:
    """Turn files into a request's `Content` values: inline while there is room, and otherwise as uploaded blobs."""
    given, room = {}, INLINE_BYTES
    for name, path in files.items():
        with path.open("rb") as file:
            if path.is_file() and (size := path.stat().st_size) <= room:
                room -= size
                given[name] = {"base64": base64.b64encode(file.read()).decode()}
            else:
                given[name] = {"blob": upload(file).blob}
    return given


def package_request(package: LocalPackage, upload: Upload) -> dict[str, Any]:
    """The body for `client.contracts.upload` or `test`. `upload` is `client.blobs.upload`."""
    return {"contract": package.document, "files": contents(package.files, upload)}


def write_starter(folder: Path) -> list[Path]:
    """Make a working package named after `folder`. No file is overwritten."""
    names = [p.relative_to(STARTER) for p in sorted(STARTER.rglob("*")) if p.is_file() and p.suffix != ".pyc"]
    if taken := next((folder / name for name in names if (folder / name).exists()), None):
        raise Problem(409, "already_exists", f"{taken} exists already. Choose an empty folder.")
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(STARTER / name, folder / name)
    title = re.sub(r"[^A-Za-z0-9._-]+", "-", folder.resolve().name).strip("._-")[:64] or "factors"
    (folder / FILENAME).write_text((STARTER / FILENAME).read_text().replace('"factors"', json.dumps(title)))
    return [folder / name for name in names]

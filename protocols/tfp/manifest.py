"""A check as it is stored, and the `/input/manifest.json` that tells the checker about it."""

import json
from collections.abc import Sequence
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any

from pinfold.protocols.api.runs import Result, ResultKind
from pinfold.protocols.limits import Limits
from pinfold.protocols.model import Digest, Filename, Model

VERSION = "tfp.verification-manifest/v0.1"
HARNESS = "/tfp/harness"

# A table of our own, because the host's `mime.types` would make the manifest differ between hosts.
_MEDIA_TYPES = {
    ".cnf": "text/plain",
    ".csv": "text/csv",
    ".gz": "application/gzip",
    ".json": "application/json",
    ".jsonl": "application/x-ndjson",
    ".md": "text/markdown",
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".py": "text/x-python",
    ".tar": "application/x-tar",
    ".tsv": "text/tab-separated-values",
    ".txt": "text/plain",
    ".xml": "application/xml",
    ".zip": "application/zip",
}


class StageKind(StrEnum):
    SANDBOX = "sandbox"
    REVIEW = "review"
    EXTERNAL = "external"


class InputFile(Model):
    #: The role of an artifact, or the key of a reference slot.
    key: Filename
    filename: Filename
    content_hash: Digest
    size_bytes: int
    media_type: str | None = None
    artifact_id: str | None = None


class PriorResult(Model):
    stage_key: str
    kind: StageKind
    result: Result


class Occasion(Model):
    """Identifies the submission and the stage that a check belongs to."""

    #: The verification's id. A fixture has none, and uses its own run's id.
    run_id: str | None = None
    verifier_contract_id: str
    problem_revision_id: str
    submission_id: str
    stage_key: str
    prior_stage_results: tuple[PriorResult, ...] = ()

    @classmethod
    def alone(cls, run_id: str) -> "Occasion":
        """Treat a check outside any contract as a one-stage contract, with ids made from its run's id."""
        unique = run_id.partition("_")[2]
        return cls(
            run_id=f"vrn_{unique}",
            verifier_contract_id=f"vct_{unique}",
            problem_revision_id=f"prv_{unique}",
            submission_id=f"sub_{unique}",
            stage_key="check",
        )


class Check(Model):
    """Everything that one run of a checker is given."""

    #: A builtin's name, a pinned image, or the filename of `script`.
    implementation: str
    script: Digest | None = None
    artifacts: tuple[InputFile, ...] = ()
    reference: tuple[InputFile, ...] = ()
    summary_md: str | None = None
    result_kind: ResultKind = ResultKind.PASS_FAIL
    evidence_schema: dict[str, Any] | bool | None = None
    occasion: Occasion | None = None

    def placed(self) -> list[tuple[str, InputFile]]:
        """Each input with its path below `/input`."""
        groups = (("artifacts", self.artifacts), ("reference", self.reference))
        return [(_path(folder, file), file) for folder, files in groups for file in files]


def _path(folder: str, file: InputFile) -> str:
    return f"{folder}/{file.key}/{file.filename}"


def _described(folder: str, file: InputFile) -> dict[str, Any]:
    guessed = _MEDIA_TYPES.get(PurePosixPath(file.filename).suffix.lower(), "application/octet-stream")
    return {
        "path": f"/input/{_path(folder, file)}",
        "filename": file.filename,
        "content_hash": file.content_hash,
        "size_bytes": file.size_bytes,
        "media_type": file.media_type or guessed,
    }


def manifest(check: Check, run_id: str, limits: Limits) -> bytes:
    occasion = check.occasion or Occasion.alone(run_id)
    document = {
        "version": VERSION,
        "run_id": occasion.run_id or run_id,
        "verifier_contract_id": occasion.verifier_contract_id,
        "stage_key": occasion.stage_key,
        "problem_revision_id": occasion.problem_revision_id,
        "submission": {
            "id": occasion.submission_id,
            "summary_md": check.summary_md,
            "summary_included": check.summary_md is not None and not check.artifacts,
        },
        "artifacts": [
            {"role": file.key, "artifact_id": file.artifact_id, **_described("artifacts", file)}
            for file in check.artifacts
        ],
        "reference": [{"key": file.key, **_described("reference", file)} for file in check.reference],
        "prior_stage_results": [prior.model_dump() for prior in occasion.prior_stage_results],
        "result_kind": check.result_kind,
        "limits": {**limits.model_dump(), "network": "none"},
    }
    # ASCII, so that a checker reads it right whatever its locale is.
    return json.dumps(document).encode()


def image_command(entrypoint: Sequence[str], cmd: Sequence[str]) -> list[str]:
    """Return an image's command. An image on TfP's base runs its CMD alone, since Pinfold does that harness's work."""
    if entrypoint and entrypoint[0] == HARNESS:
        return list(cmd)
    return [*entrypoint, *cmd]

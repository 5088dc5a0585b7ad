"""What a receipt says of a check: the program, the inputs, the limits and the result.

Labels are often few enough to guess from their hash. So a sealed check's receipt gives a salted
commitment to each reference, and adds the salt and the hash once the labels are released.
"""

import hashlib
from typing import Any

from pinfold.protocols.api.runs import Run
from pinfold.protocols.limits import Limits
from pinfold.protocols.tfp.manifest import Check, InputFile

TYPE = "pinfold.receipt/v1"


def commitment(salt: str, content_hash: str) -> str:
    return "sha256:" + hashlib.sha256(f"{salt}{content_hash}".encode()).hexdigest()


def _input(name: str, file: InputFile, salt: str | None, withheld: bool) -> dict[str, Any]:
    entry = {name: file.key, "filename": file.filename}
    if salt is not None:
        entry["commitment"] = commitment(salt, file.content_hash)
    if salt is None or not withheld:
        entry["content_hash"] = file.content_hash
    return entry


def of_check(run: Run, check: Check, limits: Limits, salt: str | None) -> dict[str, Any]:
    """Build a check's receipt. `run` must be its reader's view, so that nothing which a seal withholds is signed."""
    assert run.verdict is not None
    # A sealed stage's fixture is often the labels themselves.
    artifact_salt = salt if run.id.startswith("cfx_") else None
    summary = check.summary_md
    payload = {
        "run_id": run.id,
        "implementation": check.implementation,
        "script_hash": check.script,
        "runtime_digest": run.runtime_digest,
        "artifacts": [_input("role", file, artifact_salt, run.sealed) for file in check.artifacts],
        "reference": [_input("key", file, salt, run.sealed) for file in check.reference],
        "summary_hash": None if summary is None else commitment(artifact_salt or "", summary),
        "limits": limits.model_dump(),
        "shape": run.shape,
        "result_kind": check.result_kind.value,
        "result": run.verdict.result.value,
        "score": run.verdict.score,
        "sealed": run.sealed,
    }
    if check.occasion:
        payload["stage_key"] = check.occasion.stage_key
        payload["problem_revision_id"] = check.occasion.problem_revision_id
    if not run.sealed:
        payload["reason"] = run.verdict.reason
        payload["evidence"] = [file.model_dump() for file in run.evidence]
        payload["finished_at"] = run.finished_at
        payload["salt"] = salt
    return payload


def covers(payload: dict[str, Any], content_hash: str) -> bool:
    """Whether the receipt shows that a file with this hash was its script or one of its inputs."""
    inputs = [*payload["artifacts"], *payload["reference"]]
    return content_hash in [payload["script_hash"], *(entry.get("content_hash") for entry in inputs)]

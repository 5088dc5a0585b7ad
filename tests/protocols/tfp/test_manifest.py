import json

import pytest

from pinfold.protocols.limits import Limits
from pinfold.protocols.tfp.manifest import Check, InputFile, image_command, manifest

HASH = "sha256:" + "a" * 64


def test_the_manifest_has_exactly_the_specified_fields():
    check = Check(
        implementation="check.py",
        artifacts=[InputFile(key="document", filename="my file.JSON", content_hash=HASH, size_bytes=114)],
        reference=[InputFile(key="model", filename="a.mps", content_hash=HASH, size_bytes=4)],
    )
    data = manifest(check, "run_01", Limits(vcpu=1))
    assert b'"timeout_seconds": 120,' in data
    assert json.loads(data) == {
        "version": "tfp.verification-manifest/v0.1",
        "run_id": "vrn_01",
        "verifier_contract_id": "vct_01",
        "stage_key": "check",
        "problem_revision_id": "prv_01",
        "submission": {"id": "sub_01", "summary_md": None, "summary_included": False},
        "artifacts": [
            {
                "role": "document",
                "artifact_id": None,
                "path": "/input/artifacts/document/my file.JSON",
                "filename": "my file.JSON",
                "content_hash": HASH,
                "size_bytes": 114,
                "media_type": "application/json",
            }
        ],
        "reference": [
            {
                "key": "model",
                "path": "/input/reference/model/a.mps",
                "filename": "a.mps",
                "content_hash": HASH,
                "size_bytes": 4,
                "media_type": "application/octet-stream",
            }
        ],
        "prior_stage_results": [],
        "result_kind": "pass_fail",
        "limits": {"vcpu": 1, "memory_mb": 1024, "disk_mb": 2048, "timeout_seconds": 120, "network": "none"},
    }


@pytest.mark.parametrize(
    ("entrypoint", "command"),
    [(["/tfp/harness"], ["c"]), (["/bin/e", "-x"], ["/bin/e", "-x", "c"]), ([], ["c"])],
)
def test_only_the_tfp_harness_is_left_out_of_an_images_command(entrypoint, command):
    assert image_command(entrypoint, ["c"]) == command

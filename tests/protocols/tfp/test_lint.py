import copy
import hashlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.tfp.contract import PackageFile, contract_hash
from pinfold.protocols.tfp.lint import lint

GOOD = {"predictions": "fixtures/good.json"}
CONTRACT = {
    "name": "labels",
    "result_kind": "score",
    "submission_requirements": {"required_artifacts": [{"role": "predictions"}]},
    "reference_inputs": [{"key": "labels", "file": "reference/labels.json", "sealed": True}],
    "stages": [
        {
            "key": "format",
            "implementation": "format.py",
            "result_kind": "pass_fail",
            "reference_input_slots": [],
        },
        {
            "key": "score",
            "kind": "sandbox",
            "implementation": "score.py",
            "reference_input_slots": ["labels"],
        },
    ],
    "conformance_fixtures": [
        {"name": "a", "stage_key": "format", "artifacts": GOOD, "expected": {"result": "verified"}},
        {
            "name": "a",
            "stage_key": "score",
            "artifacts": dict(GOOD),
            "expected": {"result": "verified", "score": 1},
        },
    ],
}
REMOVE = object()


def file(content):
    return PackageFile(content_hash="sha256:" + hashlib.sha256(content.encode()).hexdigest(), size_bytes=1)


FILES = {
    path: file(path) for path in ("format.py", "score.py", "reference/labels.json", "fixtures/good.json")
}


def changed(changes):
    document = copy.deepcopy(CONTRACT)
    for path, value in changes.items():
        *parents, last = [int(step) if step.isdigit() else step for step in path.split(".")]
        parent = document
        for step in parents:
            parent = parent[step]
        if value is REMOVE:
            del parent[last]
        elif isinstance(parent, list):
            parent[last : last + 1] = [value]
        else:
            parent[last] = value
    return document


def paths(value, prefix=""):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    return [path for key, member in members for path in [f"{prefix}{key}", *paths(member, f"{prefix}{key}.")]]


@pytest.mark.parametrize(
    ("path", "value", "place", "fix"),
    [
        ("stages.0.implementation", "docker.io/me/checker:v3", "stages[0].implementation", "digest"),
        ("stages.0.implementation", "tfp-builtin/sat:1", "stages[0].implementation", "names no builtin"),
        (
            "stages.0.implementation",
            "tfp-builtin/json-schema-check:1",
            "stages[0].implementation",
            "'document'",
        ),
        ("stages.0.implementation", "../format.py", "stages[0].implementation", "inside the package"),
        ("stages.0.implementation", "other.py", "stages[0].implementation", "no file 'other.py'"),
        ("stages.0.implementation", REMOVE, "stages[0].implementation", "is required"),
        ("stages.0.limits", {"memory_mb": 12289}, "stages[0].limits.memory_mb", "12288"),
        ("stages.0.reference_input_slots", REMOVE, "stages[0].reference_input_slots", "sealed slots"),
        ("stages.0.reference_input_slots", ["lables"], "stages[0].reference_input_slots", "'labels'"),
        ("stages.0.kind", "review", "stages[0].implementation", "only to a sandbox stage"),
        ("stages.1.key", "format", "stages[1].key", "already used by stages[0]"),
        ("stages.1.result_kind", "pass_fail", "result_kind", "no stage is"),
        ("reference_inputs.0.file", "reference\\labels.json", "reference_inputs[0].file", "with /"),
        (
            "reference_inputs.1",
            {"key": "b", "file": "reference/labels.json"},
            "reference_inputs[1].file",
            "seal",
        ),
        ("conformance_fixtures.1", REMOVE, "stages[1]", "has no fixture"),
        ("conformance_fixtures.0.artifacts", {}, "conformance_fixtures[0].artifacts", "'predictions'"),
        (
            "conformance_fixtures.0.artifacts.predictions",
            "reference/labels.json",
            "conformance_fixtures[0]",
            "sealed",
        ),
        (
            "conformance_fixtures.0.reference",
            {"labels": "score.py"},
            "conformance_fixtures[0].reference.labels",
            "slot",
        ),
        ("conformance_fixtures.0.expected.score", 1, "conformance_fixtures[0].expected.score", "score stage"),
        (
            "conformance_fixtures.0.expected.tolerance",
            1,
            "conformance_fixtures[0].expected.tolerance",
            "no score",
        ),
        (
            "conformance_fixtures.0.expected.result",
            "error",
            "conformance_fixtures[0].expected.result",
            "'refuted'",
        ),
        ("submission_requirements", REMOVE, "conformance_fixtures[0].summary_md", "only text"),
    ],
)
def test_a_mistake_is_reported_with_its_place_and_fix(path, value, place, fix):
    contract, findings = lint(changed({path: value}), FILES)
    assert contract is None
    assert any(each.field == place and fix in each.message for each in findings), findings


def test_every_finding_comes_at_once_and_none_is_an_echo():
    document = changed({"nmae": 1, "stages.0.limits": {"vcpu": "2"}, "stages.1.implementation": "me/c:v3"})
    _, findings = lint(document, {path: each for path, each in FILES.items() if path != "format.py"})
    assert sorted(each.field for each in findings) == [
        "nmae",
        "stages[0].implementation",
        "stages[0].limits.vcpu",
        "stages[1].implementation",
    ]


def hashed(changes, files=FILES):
    contract, findings = lint(changed(changes), files)
    assert findings == []
    return contract_hash(contract, files)


def test_the_hash_ignores_how_a_stage_is_checked():
    assert hashed({}) == hashed({"stages.1.limits": {"memory_mb": 6144}})
    assert hashed({}) == hashed({"stages.1.implementation": "me/checker@sha256:" + "a" * 64})
    assert hashed({}) == hashed({"stages.0.kind": "sandbox"}, {**FILES, "score.py": file("new")})


def test_the_hash_covers_what_is_asked():
    assert hashed({}) != hashed({"conformance_fixtures.1.expected.score": 0.5})
    assert hashed({}) != hashed({"reference_inputs.0.sealed": False})
    assert hashed({}) != hashed({}, {**FILES, "reference/labels.json": file("new")})
    assert hashed({}) != hashed({}, {**FILES, "fixtures/good.json": file("new")})


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.sampled_from(paths(CONTRACT)),
    st.sampled_from([REMOVE, None, True, 0, 10**400, "", "a.py", "/", [], [[]], [{}], {}, {"a": []}]),
)
def test_any_damage_gives_findings_or_a_contract_that_can_be_hashed(path, value):
    contract, findings = lint(changed({path: value}), FILES)
    assert bool(findings) == (contract is None)
    assert findings or contract_hash(contract, FILES).startswith("sha256:")

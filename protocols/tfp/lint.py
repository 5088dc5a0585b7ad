"""Every mistake in a verifier package at once, each with its place and its fix.

The rules that span fields read the raw document, so that they still speak when a field elsewhere
has the wrong type. They pass over any value of the wrong type: the models report those.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError

from pinfold.protocols.oci.references import parse_reference
from pinfold.protocols.problems import FieldError, Problem
from pinfold.protocols.text import MAX_LISTED_ERRORS, field_errors
from pinfold.protocols.tfp.builtins import PREFIX, builtin_faults
from pinfold.protocols.tfp.contract import (
    FILENAME,
    MAX_FIXTURES,
    Contract,
    Files,
    check_path,
    is_image,
    is_script,
)

MAX_SCRIPT_BYTES = 4 * 1024 * 1024
MAX_FINDINGS = 1000

_Object = dict[str, Any]
_Findings = Iterator[tuple[str, str]]
_SANDBOX_KEYS = ("implementation", "limits", "reference_input_slots", "evidence_schema")


def _member(parent: Any, key: str) -> _Object:
    value = parent.get(key) if isinstance(parent, dict) else None
    return value if isinstance(value, dict) else {}


def _objects(parent: Any, key: str, prefix: str = "") -> list[tuple[str, _Object]]:
    items = parent.get(key) if isinstance(parent, dict) else None
    numbered = enumerate(items[:MAX_FIXTURES] if isinstance(items, list) else [])
    return [(f"{prefix}{key}[{index}]", item) for index, item in numbered if isinstance(item, dict)]


def _by(key: str, objects: list[tuple[str, _Object]]) -> dict[str, _Object]:
    return {item[key]: item for _, item in objects if isinstance(item.get(key), str)}


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))[:200] or "none"


def _repeats(objects: list[tuple[str, _Object]], key: str, within: str = "") -> _Findings:
    first: dict[tuple[str, str], str] = {}
    for place, item in objects:
        if isinstance(name := item.get(key), str):
            earlier = first.setdefault((name, str(item.get(within))), place)
            if earlier != place:
                yield f"{place}.{key}", f"{name!r} is already used by {earlier}; rename one"


def _is_path(value: Any) -> bool:
    try:
        return isinstance(value, str) and bool(check_path(value))
    except ValueError:
        return False


def named_files(document: Any) -> list[tuple[str, str]]:
    """The place and path of each file that a contract names."""
    named = [(f"{place}.file", slot.get("file")) for place, slot in _objects(document, "reference_inputs")]
    for place, stage in _objects(document, "stages"):
        if is_script(str(stage.get("implementation"))):
            named.append((f"{place}.implementation", stage["implementation"]))
    for place, fixture in _objects(document, "conformance_fixtures"):
        for group in ("artifacts", "reference"):
            named += [(f"{place}.{group}.{key}", path) for key, path in _member(fixture, group).items()]
    return [(place, str(path)) for place, path in named if _is_path(path)]


def named_schemas(document: Any) -> list[tuple[str, Any]]:
    """Each evidence schema with its place. The caller checks them, where a hostile one can do no harm."""
    return [
        (f"{place}.evidence_schema", stage["evidence_schema"])
        for place, stage in _objects(document, "stages")
        if isinstance(stage.get("evidence_schema"), dict)
    ]


class _Package:
    def __init__(self, document: _Object, files: Files) -> None:
        self.document, self.files = document, files
        requirements = _member(document, "submission_requirements")
        self.artifacts = _objects(requirements, "required_artifacts", "submission_requirements.")
        self.slots = _objects(document, "reference_inputs")
        self.stages = _objects(document, "stages")
        self.fixtures = _objects(document, "conformance_fixtures")
        self.roles = list(_by("role", self.artifacts))
        self.slot_by_key = _by("key", self.slots)
        self.stage_by_key = _by("key", self.stages)
        self.sealed = {key: slot for key, slot in self.slot_by_key.items() if slot.get("sealed") is True}

    def findings(self) -> _Findings:
        for place, path in named_files(self.document):
            if path not in self.files:
                yield place, f"the package has no file {path!r}; add it or correct the path"
        yield from _repeats(self.artifacts, "role")
        yield from _repeats(self.slots, "key")
        yield from _repeats(self.stages, "key")
        yield from _repeats(self.fixtures, "name", within="stage_key")
        labels = [self.files.get(str(slot.get("file"))) for slot in self.sealed.values()]
        for place, slot in self.slots:
            file = self.files.get(str(slot.get("file")))
            if not slot.get("sealed") and file and file in labels:
                yield f"{place}.file", "has the same content as a sealed slot; seal it too or change it"
        if self.document.get("result_kind") == "score" and not any(self._scored(s) for _, s in self.stages):
            yield "result_kind", "is score, but no stage is; remove one stage's result_kind"
        for place, stage in self.stages:
            yield from self._stage(place, stage)
        for place, fixture in self.fixtures:
            yield from self._fixture(place, fixture)

    def _scored(self, stage: _Object) -> bool:
        return bool((stage.get("result_kind") or self.document.get("result_kind")) == "score")

    def _selected(self, stage: _Object) -> list[str]:
        keys = stage.get("reference_input_slots")
        if not isinstance(keys, list):
            return list(self.slot_by_key)
        return [key for key in keys if isinstance(key, str)]

    def _stage(self, place: str, stage: _Object) -> _Findings:
        if stage.get("kind") in ("review", "external"):
            for key in _SANDBOX_KEYS:
                if stage.get(key) not in (None, []):
                    yield f"{place}.{key}", "applies only to a sandbox stage; remove it"
            return
        if self.sealed and stage.get("reference_input_slots") is None:
            yield (
                f"{place}.reference_input_slots",
                "is required, because the contract has sealed slots; list what this stage reads, or []",
            )
        for key in self._selected(stage):
            if key not in self.slot_by_key:
                yield (
                    f"{place}.reference_input_slots",
                    f"{key!r} is no slot; there are: {_listed(self.slot_by_key)}",
                )
        if "key" in stage and not any(each.get("stage_key") == stage["key"] for _, each in self.fixtures):
            yield place, f"has no fixture; add one with stage_key {stage['key']!r} to conformance_fixtures"
        for fault in self._implementation(stage):
            yield f"{place}.implementation", fault

    def _implementation(self, stage: _Object) -> list[str]:
        name = stage.get("implementation")
        if name is None:
            return [f"is required; give a .py file, a {PREFIX} name or a digest-pinned image"]
        if not isinstance(name, str):
            return []
        try:
            if is_image(name):
                parse_reference(name)
            elif not is_script(name):
                return builtin_faults(name, self.roles, self._selected(stage))
            elif (file := self.files.get(check_path(name))) and file.size_bytes > MAX_SCRIPT_BYTES:
                return [f"is larger than {MAX_SCRIPT_BYTES} bytes; move its data to a reference input"]
        except ValueError as fault:
            return [str(fault)]
        except Problem as problem:
            return [error.message for error in problem.errors] or [problem.detail]
        return []

    def _fixture(self, place: str, fixture: _Object) -> _Findings:
        artifacts, expected = _member(fixture, "artifacts"), _member(fixture, "expected")
        if set(artifacts) != set(self.roles):
            yield (
                f"{place}.artifacts",
                f"has the roles {_listed(artifacts)}; give exactly: {_listed(self.roles)}",
            )
        if not self.roles and fixture.get("summary_md") is None:
            yield f"{place}.summary_md", "is required, because the contract takes only text"
        if expected.get("tolerance") is not None and expected.get("score") is None:
            yield f"{place}.expected.tolerance", "has no score to apply to; add one or remove it"
        if not isinstance(key := fixture.get("stage_key"), str):
            return
        stage = self.stage_by_key.get(key)
        if stage is None or stage.get("kind") in ("review", "external"):
            yield f"{place}.stage_key", f"{key!r} is no sandbox stage; correct it or remove the fixture"
            return
        if expected.get("score") is not None and not (
            self._scored(stage) and expected.get("result") == "verified"
        ):
            yield f"{place}.expected.score", "belongs only to a verified result of a score stage; remove it"
        selected = self._selected(stage)
        for slot in _member(fixture, "reference"):
            if slot not in selected:
                yield f"{place}.reference.{slot}", f"is not a slot that stage {key!r} selects; remove it"
        given = [*artifacts.values(), *_member(fixture, "reference").values()]
        if self.sealed.keys().isdisjoint(selected) and any(
            s.get("file") in given for s in self.sealed.values()
        ):
            yield place, f"gives a sealed file to the public stage {key!r}; use another file"


def lint(document: Any, files: Files) -> tuple[Contract | None, list[FieldError]]:
    """Return the contract, if it has no findings, and the findings. The caller checks the `named_schemas`."""
    if not isinstance(document, dict):
        return None, [
            FieldError(field="", message="must be a JSON object; `pinfold verifier init` writes one")
        ]
    contract, found = None, []
    try:
        contract = Contract.model_validate_json(json.dumps(document), strict=True)
    except ValidationError as error:
        # An array with one bad item is also reported as too short, which would only mislead.
        every = field_errors(error)
        inner = {each.field.partition("[")[0] for each in every if "[" in each.field}
        found = [each for each in every if each.field not in inner]
    found += [FieldError(field=place, message=text) for place, text in _Package(document, files).findings()]
    return (None if found else contract), found


def refused(findings: list[FieldError]) -> Problem:
    listed = "; ".join(f"{each.field or FILENAME}: {each.message}" for each in findings[:MAX_LISTED_ERRORS])
    return Problem(422, "invalid_package", listed, errors=findings[:MAX_FINDINGS])

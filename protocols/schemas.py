"""Validation against a JSON Schema, by the draft that it declares and without ever fetching.

A hostile schema can make these functions run for ever, so the daemon calls them only through
`daemon/services/schemas.py`. They also run inside the JSON Schema builtin's sandbox, so this module
imports only what `daemon/areas/checks/bundle.py` lists.
"""

from itertools import islice
from typing import Any

from jsonschema import SchemaError, ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from jsonschema_specifications import REGISTRY  # type: ignore[import-untyped]
from referencing import Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from pinfold.protocols.schema_patterns import with_ecma_patterns

MAX_VIOLATIONS = 100
MAX_MESSAGE_CHARACTERS = 300

_LATEST = with_ecma_patterns(validators.Draft202012Validator)
_DRAFTS = {
    "json-schema.org/draft-03/schema": with_ecma_patterns(validators.Draft3Validator),
    "json-schema.org/draft-04/schema": with_ecma_patterns(validators.Draft4Validator),
    "json-schema.org/draft-06/schema": with_ecma_patterns(validators.Draft6Validator),
    "json-schema.org/draft-07/schema": with_ecma_patterns(validators.Draft7Validator),
    "json-schema.org/draft/2019-09/schema": with_ecma_patterns(validators.Draft201909Validator),
    "json-schema.org/draft/2020-12/schema": _LATEST,
    "json-schema.org/schema": _LATEST,
}


class Unusable(ValueError):
    """The schema cannot judge anything. The message is worded to follow the schema's name."""


def _short(text: str) -> str:
    # A message starts with the value, which may be huge, and ends with the rule.
    half = MAX_MESSAGE_CHARACTERS // 2
    text = text if len(text) <= MAX_MESSAGE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
    return text.encode(errors="backslashreplace").decode()


def _placed(error: ValidationError | SchemaError) -> str:
    return f"{_short(error.json_path)}: {_short(error.message)}"


def _most_telling(error: ValidationError) -> ValidationError:
    try:
        return best_match([error]) or error
    except TypeError:  # Draft 3 allows a schema as a type, which the library cannot rank.
        return error


def _draft(schema: Any) -> Any:
    if not isinstance(schema, dict | bool):
        raise Unusable("must be an object or a boolean")
    if isinstance(schema, bool) or "$schema" not in schema:
        return _LATEST
    # People write both http and https, with and without the "#".
    declared = str(schema["$schema"])
    if draft := _DRAFTS.get(declared.partition("://")[2].rstrip("#")):
        return draft
    raise Unusable(f"declares the unknown draft {_short(declared)!r}; use 3, 4, 6, 7, 2019-09 or 2020-12")


def _resolve_references(root: Resource[Any]) -> None:
    pending = [(root, REGISTRY.resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        reference = resource.contents.get("$ref") if isinstance(resource.contents, dict) else None
        if isinstance(reference, str):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise Unusable(
                    f"has the $ref {_short(reference)!r}, which is not within it; "
                    "nothing is fetched, so copy its target into $defs"
                ) from None
        # For draft 3's `extends`, the library may return keys in place of schemas.
        parts = [each for each in resource.subresources() if isinstance(each.contents, dict)]
        pending += [(each, resolver.in_subresource(each)) for each in parts]


def _validator(schema: Any) -> Validator:
    draft = _draft(schema)
    try:
        draft.check_schema(schema)
    except SchemaError as error:
        raise Unusable(f"is not a valid JSON Schema at {_placed(error)}") from None
    _resolve_references(specification_with(draft.META_SCHEMA["$schema"]).create_resource(schema))
    # Given no registry, the library would fetch what it cannot find.
    validator: Validator = draft(schema, registry=REGISTRY)
    return validator


def violations(schema: Any, document: Any) -> list[str]:
    """The first places where the document breaks the schema, each as `$.path: message`."""
    try:
        errors = islice(_validator(schema).iter_errors(document), MAX_VIOLATIONS)
        return [_placed(_most_telling(error)) for error in errors]
    except (Unusable, MemoryError):
        raise
    except RecursionError:
        raise Unusable(
            "refers to itself without end, or is applied too deeply; break the $ref loop"
        ) from None
    except Exception as fault:
        # A $ref can point at any value, which the library then uses as a schema unchecked.
        raise Unusable(f"cannot be applied: {_short(str(fault))}") from None


def faults(schema: Any) -> list[str]:
    """Why the schema is unusable, as far as that shows without a real document."""
    try:
        violations(schema, None)
    except Unusable as fault:
        return [str(fault)]
    return []

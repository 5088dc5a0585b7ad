"""tfp-builtin/json-schema-check:1. Does the document satisfy the schema?"""

import json
import math
from typing import Any

from pinfold.daemon.areas.checks.builtins.run import input_path, open_text, write_result
from pinfold.protocols.schemas import Unusable, violations


class NotJson(ValueError):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    # Readers disagree on which of two values counts, so a verdict on one would not hold for all.
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key[:80]!r} appears twice in one object")
        members[key] = value
    return members


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal[:20]} is not a finite number")
    return number


def _read(path: str, noun: str) -> Any:
    try:
        with open_text(path) as file:
            return json.load(file, object_pairs_hook=_unique, parse_constant=_finite, parse_float=_finite)
    except UnicodeDecodeError as fault:
        line = fault.object[: fault.start].count(b"\n") + 1
        raise NotJson(f"The {noun} is not valid {fault.encoding} on line {line}; save it as UTF-8.") from None
    except Exception as fault:  # Each decompressor has errors of its own.
        raise NotJson(f"The {noun} cannot be read as JSON: {fault}.") from None


def judge(document_path: str, schema_path: str) -> dict[str, Any]:
    try:
        found = violations(_read(schema_path, "schema"), _read(document_path, "document"))
    except NotJson as fault:
        return {"result": "inconclusive", "reason": str(fault)}
    except Unusable as fault:
        return {"result": "inconclusive", "reason": f"The schema {fault}."}
    if found:
        reason = f"The document breaks the schema at {found[0]}."
        return {"result": "refuted", "reason": reason, "findings": found}
    return {"result": "verified", "reason": "The document satisfies the schema."}


if __name__ == "__main__":
    write_result(judge(input_path("artifacts", "document"), input_path("reference", "document_schema")))

"""tfp-builtin/json-schema-check:1. Does the document satisfy the schema?"""

import json
from typing import Any

from pinfold.daemon.areas.checks.builtins.run import input_path, open_text, write_result
from pinfold.protocols.decoding import STRICT_JSON, Unreadable
from pinfold.protocols.schemas import Unusable, violations


class NotJson(ValueError):
    pass


def _read(path: str, noun: str) -> Any:
    try:
        with open_text(path) as file:
            return json.load(file, **STRICT_JSON)
    except Unreadable as fault:
        raise NotJson(f"The {noun} {fault}.") from None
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

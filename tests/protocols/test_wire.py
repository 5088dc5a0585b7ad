import hashlib
import json

import msgspec

from pinfold.protocols.worker import wire
from pinfold.protocols.worker.steps import StepResult

#: For each version of the wire, a digest of its messages' forms.
FORMS = {1: "10994d900393f534"}


def without_prose(schema):
    if isinstance(schema, dict):
        return {key: without_prose(value) for key, value in schema.items() if key != "description"}
    return list(map(without_prose, schema)) if isinstance(schema, list | tuple) else schema


def test_a_change_to_the_wire_comes_with_a_new_version():
    """A new daemon may meet an old worker, which would misread it."""
    methods = {
        f"{interface.__name__}.{name}": tuple[method.arguments.type, method.result.type]
        for interface, named in wire.METHODS.items()
        for name, method in named.items()
    }
    forms = without_prose([list(methods), msgspec.json.schema_components([*methods.values(), StepResult])])
    assert hashlib.sha256(json.dumps(forms, sort_keys=True).encode()).hexdigest()[:16] == FORMS[wire.VERSION]

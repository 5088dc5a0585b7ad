import hashlib
import json

import msgspec

from pinfold.protocols.worker import link, wire
from pinfold.protocols.worker.steps import StepResult

#: For each version of the wire, a digest of its messages' forms.
FORMS = {1: "10994d900393f534", 2: "2a2a76168b15c3e9", 3: "a08ec5b42302b834"}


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
    published = [decoder.type for decoder in (link.FOR_WORKER, link.FOR_DAEMON, link.A_WANT, link.A_RANGE)]
    types = [*methods.values(), StepResult, *published]
    forms = without_prose([list(methods), msgspec.json.schema_components(types)])
    assert hashlib.sha256(json.dumps(forms, sort_keys=True).encode()).hexdigest()[:16] == FORMS[wire.VERSION]

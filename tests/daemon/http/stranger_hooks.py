"""Loaded by schemathesis: has generated requests name another tenant's things, and looks for those in each reply."""

import json
import os
from urllib.parse import unquote

import schemathesis

#: `fields` gives the thing for a field of that name. `marks` are texts that only their owner may be shown.
OWNERS = json.loads(os.environ["OWNERS_THINGS"])


def _aimed(value, key=None):
    if isinstance(value, dict):
        return {name: _aimed(each, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_aimed(each, key) for each in value]
    # By the length, which the seed decides, so that some requests get past the lookup.
    return OWNERS["fields"].get(key, value) if isinstance(value, str) and len(value) % 3 != 1 else value


@schemathesis.hook
def before_call(context, case, kwargs):
    case.query, case.body = _aimed(case.query), _aimed(case.body)


@schemathesis.check
def no_other_tenants_data(context, response, case):
    asked = unquote(response.request.url) + repr(case.body)
    shown = repr(dict(response.headers)) + response.content.decode(errors="replace")
    leaked = [
        mark
        for mark in OWNERS["marks"]
        if mark in shown and (response.status_code < 300 or mark not in asked)
    ]
    assert not leaked, f"The reply shows another tenant's {leaked}"

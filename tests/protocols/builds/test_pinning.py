import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.builds.pinning import pin
from pinfold.protocols.problems import Problem

CONTRACT = """{ "name" : "größe \\u00e9", "implementation": "decoy", "tolerance": 1.50e0,\r
\t"stages": [\r
\t\t{"key": "format", "kind": "sandbox", "implementation": "OLD", "limits": {"vcpu": 0.50}},\r
\t\t{\r
\t\t\t"key": "score",\r
\t\t\t"implementation": "OLD"\r
\t\t},\r
\t\t{"key": "review", "kind": "manual"} ]}"""


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_only_the_implementation_changes(mark, encoding):
    pinned = pin((mark + CONTRACT).encode(encoding), "format", "NEW", {})
    assert pinned == (mark + CONTRACT.replace("OLD", "NEW", 1)).encode(encoding)


def test_limits_join_those_already_there():
    pinned = pin(CONTRACT.encode(), "format", "OLD", {"memory_mb": 512}).decode()
    assert pinned == CONTRACT.replace('"vcpu": 0.50', '"vcpu": 0.50, "memory_mb": 512')


def test_new_limits_are_indented_as_their_neighbours():
    pinned = pin(CONTRACT.encode(), "score", "OLD", {"vcpu": 1}).decode()
    assert pinned == CONTRACT.replace('"OLD"\r', '"OLD",\r\n\t\t\t"limits": {"vcpu": 1}\r')


@pytest.mark.parametrize(
    ("text", "key", "message"),
    [
        (CONTRACT, None, "several sandbox stages. Choose one of 'format', 'score' with --stage"),
        (CONTRACT, "review", "no sandbox stage 'review'"),
        ('{"stages": [1]}', None, "no sandbox stage"),
        ("[]", None, "no list of stages"),
        ('{"stages": [', None, "not valid JSON"),
    ],
)
def test_a_contract_without_one_clear_stage_is_refused(text, key, message):
    with pytest.raises(Problem, match=message):
        pin(text.encode(), key, "NEW", {})


keys = st.sampled_from(["limits", "implementation", "stages", "vcpu", '}",:'])
values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda v: st.lists(v) | st.dictionaries(keys, v),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(keys, values), st.dictionaries(keys, values), st.sampled_from([None, 0, 2, "\t"]))
def test_editing_the_text_agrees_with_editing_the_document(top, stage, indent):
    data = json.dumps({**top, "stages": [stage]}, indent=indent).encode()
    limits = stage["limits"] if isinstance(stage.get("limits"), dict) else {}
    expected = {**stage, "implementation": "NEW", "limits": {**limits, "vcpu": 2}}
    assert json.loads(pin(data, None, "NEW", {"vcpu": 2})) == {**top, "stages": [expected]}

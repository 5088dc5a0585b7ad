import copy

import pytest

from tests.compatibility import schemas, surface
from tests.support import release
from tests.support.daemon import Daemon


def test_all_that_was_released_is_still_offered(daemon):
    broken = surface.breaks(surface.pinned(), surface.facts_of(daemon))
    assert not broken, "\n".join(broken)


@pytest.mark.slow
def test_the_pinned_facts_are_those_of_the_release():
    with Daemon(env=release.environment(), fresh=True) as released:
        assert surface.facts_of(released.start(), "--defined") == surface.pinned()


@pytest.fixture(scope="module")
def document(daemon):
    return daemon.http().get("/openapi.json").json()


def breaks_of(document, edit):
    edited = copy.deepcopy(document)
    edit(edited["components"]["schemas"], edited["paths"])
    return surface.breaks(set(schemas.api_facts(document)), set(schemas.api_facts(edited)))


def add_field(schema, required):
    schema["properties"]["colour"] = {"enum": ["red"]}
    schema["required"] = [*schema.get("required", ()), *(["colour"] if required else ())]


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (lambda named, paths: paths.pop("/v1/status"), "gone: route GET:/v1/status admits read"),
        (lambda named, paths: named["Run"]["properties"].pop("pool"), "gone: reply Run.pool gives string"),
        (lambda named, paths: named["Run"]["required"].remove("id"), "new: reply Run.id gives nothing"),
        (lambda named, paths: named["Kind"]["enum"].remove("gate"), 'gone: request Kind accepts "gate"'),
        (lambda named, paths: named["Ending"]["enum"].append("odd"), 'new: reply Ending gives "odd"'),
        (
            lambda named, paths: named["Session"]["properties"]["state"]["enum"].append("odd"),
            'new: reply Session.state gives "odd"',
        ),
        (lambda named, paths: add_field(named["NewSession"], True), "new: request NewSession needs colour"),
        (lambda named, paths: add_field(named["Expected"], False), "new: reply Expected gives colour"),
    ],
)
def test_a_change_that_would_fail_a_released_client_is_found(document, edit, found):
    assert found in breaks_of(document, edit)


@pytest.mark.parametrize(
    "edit",
    [
        lambda named, paths: paths.update({"/v1/other": paths["/v1/runs"]}),
        lambda named, paths: add_field(named["Run"], True),
        lambda named, paths: add_field(named["NewSession"], False),
        lambda named, paths: named["NewAgent"]["required"].remove("name"),
        lambda named, paths: named["PostedResult"]["properties"]["result"]["enum"].append("odd"),
    ],
)
def test_an_addition_is_no_break(document, edit):
    assert breaks_of(document, edit) == []


@pytest.mark.parametrize(
    ("today", "found"),
    [
        (["takes a at 0", "takes b at 1", "takes c"], []),
        (["needs a at 0"], ["gone: python f takes b"]),
        (["needs a at 0", "takes b", "needs c"], ["new: python f needs c"]),
        (["takes b at 0", "takes a at 1"], ["gone: python f needs a at 0"]),
    ],
)
def test_a_function_may_only_gain_optional_parameters(today, found):
    released = {"python f needs a at 0", "python f takes b"}
    assert surface.breaks(released, {f"python f {fact}" for fact in today}) == found

from contextlib import closing

import pytest
import trio

from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.protocols.schemas import Unusable


@pytest.fixture
def schemas():
    with closing(SchemaValidator()) as validator:
        yield validator


async def test_a_worker_gives_the_same_answers_as_the_rules(schemas):
    assert await schemas.violations("t", {"type": "string"}, "a\u2028\n") == []
    assert await schemas.violations("t", {"type": "string"}, 5) == ["$: 5 is not of type 'string'"]
    assert await schemas.faults("t", {"type": "string"}) == []
    assert "$ref loop" in (await schemas.faults("t", {"$ref": "#"}))[0]


@pytest.mark.slow
async def test_a_catastrophic_pattern_is_stopped_while_another_tenant_is_served(schemas):
    order = []

    async def hostile():
        with pytest.raises(Unusable, match="simplify"):
            await schemas.violations("hostile", {"pattern": "^(a+)+$"}, "a" * 80 + "!")
        order.append("hostile")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(hostile)
        await trio.sleep(0.05)
        assert await schemas.violations("other", True, 1) == []
        order.append("other")
    assert order == ["other", "hostile"]
    assert await schemas.violations("hostile", True, 1) == []


@pytest.mark.slow
async def test_references_that_multiply_are_stopped(schemas):
    levels = {f"n{n}": {"allOf": [{"$ref": f"#/$defs/n{n + 1}"}] * 10} for n in range(20)}
    schema = {"$defs": {**levels, "n20": True}, "$ref": "#/$defs/n0"}
    assert "simplify" in (await schemas.faults("t", schema))[0]

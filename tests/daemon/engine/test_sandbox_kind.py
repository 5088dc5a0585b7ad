"""The runs of kept sandboxes, which the API shows as sessions."""

from dataclasses import replace

import pytest
from msgspec import structs
from pydantic import ValidationError

from pinfold import Problem
from pinfold.daemon.areas.runs.driver import CommandDriver
from pinfold.daemon.areas.runs.views import show
from pinfold.protocols.api.runs import CommandRequest, RunQuery
from pinfold.protocols.limits import Kind
from tests.support.engine_rig import TENANT
from tests.support.guests import request


class KeptDriver(CommandDriver):
    kind = Kind.SANDBOX


async def admit(rig):
    new = await rig.engine.drivers["command"].plan(TENANT, CommandRequest(**request("exit 0")))
    return await rig.engine.admit(TENANT, replace(new, driver=KeptDriver, step="sbx_1"))


async def test_the_default_pool_runs_it_and_it_is_shown_as_a_session_with_its_sandbox(rig, autojump_clock):
    await rig.start()
    admission = await admit(rig)
    run = await rig.finished(await rig.store.write(lambda db: rig.engine.add(db, admission)))
    shown = show(structs.replace(run, runner=f"sha256:{0:064}"))
    assert (run.kind, run.step) == (Kind.SANDBOX, "sbx_1")
    assert (shown.kind, shown.sandbox, shown.step, shown.job) == ("session", "sbx_1", None, None)


@pytest.mark.parametrize("pool", ['kinds = ["session"]', 'kinds = ["sandbox"]\ntenants = ["other"]'])
async def test_it_is_refused_when_no_pool_takes_it(rig, autojump_clock, pool):
    await rig.start(f"[pools.default]\n{pool}")
    with pytest.raises(Problem, match='add "sandbox" to the kinds') as refused:
        await admit(rig)
    assert refused.value.code == "no_pool"


def test_a_list_cannot_ask_for_a_kind_that_is_never_shown():
    with pytest.raises(ValidationError, match="have the kind session"):
        RunQuery(kind=Kind.SANDBOX)

import logging
from contextlib import closing

import pytest
import trio
import trio.testing

from pinfold.store.schema import migrate
from tests.support.engine_rig import Rig


@pytest.fixture(scope="session")
def migrated(tmp_path_factory):
    migrate(path := tmp_path_factory.mktemp("engine") / "pinfold.db")
    return path


@pytest.fixture
async def rig(autojump_clock, tmp_path, migrated, caplog):
    """Not started yet. A fault that the engine only logs fails the test."""
    assert trio.lowlevel.current_clock() is autojump_clock, "the test must name autojump_clock itself"
    async with trio.open_nursery() as nursery:
        rig = Rig(nursery, tmp_path, migrated)
        yield rig
        nursery.cancel_scope.cancel()
    with closing(rig.db):
        await trio.testing.wait_all_tasks_blocked()
    assert [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR] == []

"""A feature is one area of the daemon: its routes, its kinds of work, and its state."""

import importlib
import importlib.util
import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import pinfold.daemon.areas
from pinfold.store.db import Db
from pinfold.store.jobs import JobRecord
from pinfold.store.runs import RunRecord

if TYPE_CHECKING:
    from pinfold.daemon.core import Core
    from pinfold.daemon.engine.drivers import Driver
    from pinfold.daemon.engine.jobs import Workflow
    from pinfold.daemon.http.routes import Routes


class Feature:
    """One instance lives as long as the daemon. `core.feature(TheClass)` finds it."""

    routes: ClassVar[Sequence["Routes"]] = ()
    drivers: ClassVar[Sequence[type["Driver[Any]"]]] = ()
    workflows: ClassVar[Sequence[type["Workflow[Any]"]]] = ()

    def __init__(self, core: "Core") -> None:
        self.core = core

    async def start(self) -> None:
        """Before interrupted runs and jobs are recovered, and before the first request."""

    async def serve(self) -> None:
        """A task that is cancelled when the daemon stops."""

    async def drain(self) -> None:
        """The daemon is stopping: ask long-lived work to end. What is left after the drain time is lost."""

    async def sweep(self) -> None:
        """After each pass of retention."""

    def reconfigure(self) -> None:
        """`core.config` has been replaced."""

    def run_finished(self, db: Db, run: RunRecord) -> None:
        """Inside the transaction that finishes any run."""

    def job_finished(self, db: Db, job: JobRecord) -> None:
        """Inside the transaction that finishes any job."""


def discover() -> list[type[Feature]]:
    """The features that each `daemon/areas/AREA/routes.py` defines."""
    areas = [area.name for area in pkgutil.iter_modules(pinfold.daemon.areas.__path__) if area.ispkg]
    for name in (f"pinfold.daemon.areas.{area}.routes" for area in areas):
        if importlib.util.find_spec(name):
            importlib.import_module(name)
    return Feature.__subclasses__()

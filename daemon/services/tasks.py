"""Work that outlives a request. All of it is cancelled when the daemon stops."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVarTuple

import trio

from pinfold.protocols.exception_groups import first_error
from pinfold.protocols.people import current_actor
from pinfold.protocols.sharing import current_tenant

Arguments = TypeVarTuple("Arguments")
log = logging.getLogger(__name__)


class Tasks:
    def __init__(self, nursery: trio.Nursery, on_essential_death: Callable[[], object]) -> None:
        self._nursery = nursery
        self._on_essential_death = on_essential_death

    def spawn(
        self,
        task: Callable[[*Arguments], Awaitable[object]],
        *arguments: *Arguments,
        tenant: str | None = None,
    ) -> None:
        """Start a task. A fault in it is logged, and stops nothing else. `tenant` is by default the current one.

        The task is the daemon's own, so it does not inherit the limit of the token whose request started it.
        """

        async def guarded() -> None:
            current_actor.set(None)
            if tenant is not None:
                current_tenant.set(tenant)
            try:
                await task(*arguments)
            except Exception:
                name = getattr(task, "__qualname__", task)
                log.exception("a task failed", extra={"fields": {"task": name}})

        if not self._nursery.cancel_scope.cancel_called:
            self._nursery.start_soon(guarded)

    def spawn_essential(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Start a task that the daemon cannot work without. The daemon stops if it raises or returns."""

        async def watched() -> None:
            fault = None
            try:
                await task()
            except Exception as error:
                fault = error
            cause = "it returned" if fault is None else repr(first_error(fault))
            log.critical(
                "an essential task died, so the daemon stops",
                exc_info=fault,
                extra={"fields": {"task": name, "cause": cause}},
            )
            self._on_essential_death()

        self._nursery.start_soon(watched)

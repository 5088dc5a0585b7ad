"""The cgroups within a sandbox's own. Each process that has limits of its own gets one that was never used.

To make and remove one takes about as long as a short program runs, so both are done while another process runs.
"""

import itertools
from contextlib import suppress

from pinfold.isolation.linux.cgroups import Cgroup
from pinfold.isolation.worker.container import Container
from pinfold.isolation.worker.launch import OwnLimits
from pinfold.protocols.limits import MB


class Parts:
    def __init__(self, container: Container) -> None:
        self._container = container
        self._numbers = itertools.count(1)
        #: The memory and pids of the last process. The next will probably have the same.
        self._limits = 0, 0
        self._next: Cgroup | None = None
        self._used: list[Cgroup] = []

    def take(self, own: OwnLimits) -> Cgroup:
        """Return a new cgroup with these limits, which the caller gives back or closes. Raises OSError."""
        if self._limits != (own.memory_mb, own.pids):
            self._drop_next()
            self._limits = own.memory_mb, own.pids
        part, self._next = self._next or self._make(), None
        try:
            part.forget_ooms()
        except OSError:
            part.close()
            self.give_back(part)
            raise
        return part

    def give_back(self, part: Cgroup) -> None:
        """Take a cgroup that has no process left. It is removed when another is made, or with the sandbox."""
        self._used.append(part)

    def prepare_next(self) -> None:
        self._remove_used()
        # If the host is short of something, `take` tries again and reports it.
        with suppress(OSError):
            if self._next is None:
                self._next = self._make()
                self._next.open_counts()

    def close(self) -> None:
        """Let go of the descriptors of every cgroup that is not in use."""
        self._drop_next()
        for part in self._used:
            part.close()

    def _drop_next(self) -> None:
        if self._next:
            self.give_back(self._next)
            self._next = None

    def _remove_used(self) -> None:
        """Each holds kernel memory that counts against the sandbox, and a host has room for only so many."""
        while self._used:
            with suppress(OSError):
                self._used.pop().remove()

    def _make(self) -> Cgroup:
        self._remove_used()
        part = self._container.cgroup.part(f"step-{next(self._numbers)}")
        memory_mb, pids = self._limits
        try:
            part.create()
            # The sandbox's quota holds already. Runtimes such as Java's look only at their own cgroup's.
            part.limit(self._container.vcpu, memory_mb * MB, pids)
            part.let_join(self._container.init_owner)
        except OSError:
            part.close()
            self.give_back(part)
            raise
        return part

"""How the registry reaches a fake worker: at once, or over a line that a test can cut."""

import inspect
from functools import partial

import trio

from tests.support.fake_worker import FakeProcess, FakeSandbox


class FakeLink:
    in_contact = True
    last_contact = None

    def __init__(self, worker):
        self.worker = self.client = worker

    @property
    def info(self):
        return self.worker.described

    def id(self):
        return self.info.id


class Line(FakeLink):
    """While it is cut, calls and answers wait, and none is lost."""

    def __init__(self, worker, on_change):
        super().__init__(worker)
        self.client = _Far(worker, self)
        self._on_change = on_change
        self._mended, self._unsent = None, []

    def cut(self, noticed=True):
        self._mended, self.in_contact = trio.Event(), not noticed
        self._on_change()

    def mend(self):
        self._mended.set()
        self._mended, self.in_contact = None, True
        while self._unsent:
            self._unsent.pop(0)()
        self._on_change()

    async def _cross(self):
        while self._mended is not None:
            await self._mended.wait()

    async def call(self, method, *arguments):
        await self._cross()
        try:
            answer = await method(*arguments)
        except Exception:
            await self._cross()
            raise
        await self._cross()
        return _Far(answer, self) if isinstance(answer, FakeSandbox | FakeProcess) else answer

    def tell(self, method, *arguments):
        if self._mended is not None:
            self._unsent.append(partial(method, *arguments))
        else:
            method(*arguments)


class _Far:
    def __init__(self, target, line):
        self._target, self._line = target, line

    def __getattr__(self, name):
        method = getattr(self._target, name)
        return partial(self._line.call if inspect.iscoroutinefunction(method) else self._line.tell, method)

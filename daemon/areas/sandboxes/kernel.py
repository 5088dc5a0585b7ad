"""The guest's side of `code.py`. It runs on the image's own Python, 3.8 or later, and needs only the standard library.

It is two processes. The interpreter runs the code. The relay, its parent, turns all that the interpreter and its
children write into lines of JSON, and keeps the time. So neither a crash nor a held GIL loses output or a timeout.
"""

from __future__ import annotations

import ast
import base64
import builtins
import codecs
import contextlib
import importlib.machinery
import io
import json
import linecache
import os
import re
import select
import signal
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from functools import partial
from typing import Any

PIPE_BYTES = 1 << 20
#: After a little output, the relay waits this long for more, so that a chatty loop makes few lines.
GATHER_SECONDS, LITTLE_BYTES = 0.01, 4096
MAX_REPR, MAX_ERROR = 100_000, 30_000
CO_COROUTINE = 0x80
REPRS = {
    "html": "text/html",
    "markdown": "text/markdown",
    "latex": "text/latex",
    "svg": "image/svg+xml",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "pdf": "application/pdf",
    "json": "application/json",
    "javascript": "application/javascript",
}


def clean(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def shorten(text: str, most: int) -> str:
    cut = f"\n[{len(text) - most:,} characters left out]\n"
    return clean(text if len(text) <= most else text[: most // 2] + cut + text[-most // 2 :])


def line_of(**message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


# The interpreter


def representations(value: Any) -> dict[str, str]:
    found: dict[str, Any] = {"text/plain": shorten(repr(value), MAX_REPR)}
    if not isinstance(value, type):
        for name, media_type in REPRS.items():
            with contextlib.suppress(Exception):
                shown = getattr(value, f"_repr_{name}_")()
                shown = shown[0] if isinstance(shown, tuple) else shown
                found[media_type] = json.dumps(shown) if name == "json" and shown is not None else shown
        with contextlib.suppress(Exception):
            bundle = value._repr_mimebundle_(include=None, exclude=None)
            for media_type, shown in dict(bundle[0] if isinstance(bundle, tuple) else bundle).items():
                found[clean(media_type)] = shown if isinstance(shown, (str, bytes)) else json.dumps(shown)
    if getattr(sys.modules.get("matplotlib.figure"), "Figure", None) in type(value).__mro__:
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
        value.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")
        found["image/png"] = png.getvalue()
    return {
        media_type: clean(shown) if isinstance(shown, str) else base64.b64encode(shown).decode()
        for media_type, shown in found.items()
        if isinstance(shown, (str, bytes))
    }


def parse(code: str, filename: str) -> ast.Module:
    """Parse code in which, as in a notebook, a line may be `!COMMAND`, `%pip …` or `%matplotlib …`."""

    def as_python(match: re.Match[str]) -> str:
        command = match[2] or (f"{sys.executable} -m {match[3]}" if match[3] else ":")
        return f"{match[1]}_ = __import__('subprocess').call({command!r}, shell=True)"

    try:
        return ast.parse(code, filename)
    except SyntaxError:
        plain = re.sub(r"(?m)^([ \t]*)(?:!(?!=)(.+)|%(pip .*)|%matplotlib\b.*)$", as_python, code)
    return ast.parse(plain, filename)


def describe(error: BaseException) -> dict[str, str]:
    """Describe an exception, with a traceback that has none of this program's frames."""
    report = traceback.TracebackException.from_exception(error)
    ours = describe.__code__.co_filename
    report.stack[:] = [frame for frame in report.stack if frame.filename not in (ours, ast.__file__)]
    return {
        "name": shorten(type(error).__name__, 200),
        "message": shorten(str(report), MAX_ERROR),
        "traceback": shorten("".join(report.format()), MAX_ERROR),
    }


@contextlib.contextmanager
def environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


class Interpreter:
    def __init__(self, messages: int) -> None:
        self.messages = messages
        self.sending = threading.Lock()
        self.pid = os.getpid()
        self.interruptible = False
        self.count = 0
        self.loop: Any = None
        # The code gets a `__main__` of its own, where pickle finds its classes.
        self.program, self.main = sys.modules["__main__"], types.ModuleType("__main__")

    def serve(self, requests: int) -> None:
        sys.modules["__main__"] = self.main
        sys.path.insert(0, "")
        sys.meta_path.insert(0, self)
        vars(builtins)["display"] = self.display
        signal.signal(signal.SIGINT, self.interrupt)
        with open(requests, "rb") as lines:
            for line in lines:
                self.answer(json.loads(line))

    def interrupt(self, *_: object) -> None:
        if self.interruptible:
            raise KeyboardInterrupt

    def answer(self, request: dict[str, Any]) -> None:
        error = None
        with environment(request["env"]):
            for step in (partial(self.run, request), self.show_figures):
                try:
                    try:
                        self.interruptible = True
                        step()
                    finally:
                        self.interruptible = False
                except BaseException as raised:
                    error = error or describe(raised)
                if os.getpid() != self.pid:  # The code forked.
                    os._exit(1 if error else 0)
        # `asyncio.run` and the like may have left another handler installed.
        signal.signal(signal.SIGINT, self.interrupt)
        self.send(type="end", error=error)

    def run(self, request: dict[str, Any]) -> None:
        if request["cwd"]:
            os.chdir(os.path.expanduser(request["cwd"]))
        importlib.invalidate_caches()
        self.count += 1
        code, filename = request["code"], f"<code {self.count}>"
        linecache.cache[filename] = (len(code), None, (code + "\n").splitlines(True), filename)
        tree = parse(code, filename)
        last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        self.evaluate(tree, filename, "exec")
        if isinstance(last, ast.Expr):
            value = self.evaluate(ast.Expression(last.value), filename, "eval")
            if value is not None and not code.rstrip().endswith(";"):
                vars(self.main)["_"] = value
                self.send(type="value", main=True, data=representations(value))

    def evaluate(self, tree: ast.Module | ast.Expression, filename: str, mode: str) -> Any:
        compiled = compile(tree, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        value = eval(compiled, vars(self.main))
        if not compiled.co_flags & CO_COROUTINE:
            return value
        import asyncio

        self.loop = self.loop or asyncio.new_event_loop()
        task = self.loop.create_task(value)
        try:
            return self.loop.run_until_complete(task)
        finally:
            task.cancel()

    def display(self, *values: Any) -> None:
        for value in values:
            self.send(type="value", main=False, data=representations(value))

    def show_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            self.display(*map(pyplot.figure, pyplot.get_fignums()))

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """Gives pyplot our `show` as it is imported, whichever backend the code chooses."""
        spec: Any = name == "matplotlib.pyplot" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_change(pyplot: Any) -> None:
            load(pyplot)
            pyplot.show = lambda *_, **__: self.show_figures()

        spec.loader.exec_module = load_and_change
        return spec

    def send(self, **message: Any) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self.sending:
            # An interruption may have left half a line.
            write_all(self.messages, b"\n" + line_of(**message))


# The relay


class Relay:
    def __init__(self, interpreter: int, requests: int, messages: int, stdout: int, stderr: int) -> None:
        self.interpreter, self.requests, self.messages = interpreter, requests, messages
        self.streams = {stdout: "stdout", stderr: "stderr"}
        self.decoders = {each: codecs.getincrementaldecoder("utf-8")("replace") for each in self.streams}
        self.unended = {0: b"", messages: b""}
        self.waiting: dict[str, Any] | None = None
        #: What the present call may still send. Between calls it is empty, and output is dropped.
        self.room: dict[str, int] = {}
        self.timed_out = self.truncated = False

    def serve(self) -> None:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, self.time_out)
        for each in self.streams:
            os.set_blocking(each, False)
        while not (ended := os.waitpid(self.interpreter, os.WNOHANG))[0]:
            ready = select.select([woken, *self.unended, *self.streams], [], [])[0]
            if woken in ready:
                os.read(woken, PIPE_BYTES)
            if 0 < self.pass_output() < LITTLE_BYTES:
                select.select(list(self.unended), [], [], GATHER_SECONDS)
            for message in self.read(self.messages) if self.messages in ready else ():
                self.pass_message(message)
            for request in self.read(0) if 0 in ready else ():
                self.waiting = request
                if self.room:  # Nobody waits for the present call any more.
                    os.killpg(0, signal.SIGINT)
            if self.waiting and not self.room:
                self.begin(self.waiting)
        self.pass_output()
        if os.WIFSIGNALED(ended[1]):
            with contextlib.suppress(OSError):
                signal.signal(os.WTERMSIG(ended[1]), signal.SIG_DFL)
            os.kill(os.getpid(), os.WTERMSIG(ended[1]))
        os._exit(os.WEXITSTATUS(ended[1]))

    def read(self, descriptor: int) -> list[dict[str, Any]]:
        if not (data := os.read(descriptor, PIPE_BYTES)):
            del self.unended[descriptor]
            return []
        *lines, self.unended[descriptor] = (self.unended[descriptor] + data).split(b"\n")
        whole = []
        for line in lines:
            with contextlib.suppress(ValueError):
                whole.append(json.loads(line))
        return whole

    def begin(self, request: dict[str, Any]) -> None:
        self.waiting, self.room, self.timed_out, self.truncated = None, request["room"], False, False
        write_all(1, request["mark"].encode())
        signal.setitimer(signal.ITIMER_REAL, request["seconds"], 1)
        with contextlib.suppress(BrokenPipeError):
            write_all(self.requests, line_of(**request))

    def time_out(self, *_: object) -> None:
        self.timed_out = True
        os.killpg(0, signal.SIGINT)

    def pass_output(self) -> int:
        size = 0
        for descriptor, name in list(self.streams.items()):
            with contextlib.suppress(BlockingIOError):
                if not (data := os.read(descriptor, PIPE_BYTES)):
                    del self.streams[descriptor]
                size += len(data)
                text = self.decoders[descriptor].decode(data)
                if kept := text[: self.room.get(name, 0)]:
                    self.room[name] -= len(kept)
                    write_all(1, line_of(type=name, text=kept))
                self.truncated |= len(kept) < len(text)
        return size

    def pass_message(self, message: dict[str, Any]) -> None:
        self.pass_output()
        if message["type"] == "end":
            signal.setitimer(signal.ITIMER_REAL, 0)
            write_all(1, line_of(**message, timed_out=self.timed_out, truncated=self.truncated))
            self.room = {}
        elif self.room.get("values") and len(line := line_of(**message)) <= self.room["value_bytes"]:
            self.room["values"] -= 1
            self.room["value_bytes"] -= len(line)
            write_all(1, line)
        else:
            self.truncated = True


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, messages, stdout, stderr = (os.pipe() for _ in range(4))
    for each in (stdout, stderr):
        os.fchmod(each[0], 0o666)  # So that any user may open /dev/stdout.
    relays, interpreters = zip(requests[::-1], messages, stdout, stderr)
    if interpreter := os.fork():
        for descriptor in interpreters:
            os.close(descriptor)
        Relay(interpreter, *relays).serve()
    for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), stdout[1], stderr[1])):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for descriptor in relays:
        os.close(descriptor)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
    Interpreter(messages[1]).serve(requests[0])


if __name__ == "__main__":
    main()

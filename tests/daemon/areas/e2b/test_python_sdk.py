import asyncio
import io
import random
import re

import e2b
import pytest
from e2b import PtySize, SandboxException, SandboxQuery, SandboxState
from e2b_code_interpreter import AsyncSandbox, Sandbox

from tests.support.daemon import eventually


def listed(**query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found += [each.sandbox_id for each in pages.next_items()]
    return found


def test_a_sandbox_is_one_of_pinfolds_own_from_creation_to_its_end(client):
    labels = {"job": "a b&c=d%20"}
    first = e2b.Sandbox.create(metadata=labels, envs={"WHO": "me"}, memory_mb=128, idempotency_key="once")
    again = e2b.Sandbox.create(metadata=labels, envs={"WHO": "me"}, memory_mb=128, idempotency_key="once")
    second = Sandbox.create("mine", memory_mb=128)
    assert again.commands.run("echo $WHO $(whoami) $PWD").stdout == "me user /home/user\n"
    assert listed() == [second.sandbox_id, first.sandbox_id]
    assert listed(metadata=labels) == [first.sandbox_id]
    assert client.sandboxes.get(first.sandbox_id).labels == first.get_info().metadata == labels
    assert first.get_host(80).endswith(".invalid")

    assert (first.kill(), first.kill(), first.is_running(), listed()) == (
        True,
        False,
        False,
        [second.sandbox_id],
    )
    for call in (first.get_info, first.connect, first.pause, lambda: first.set_timeout(9)):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()


def test_a_pause_keeps_the_files_and_stops_the_clock(sandbox, client):
    sandbox.files.write("kept", "still here")
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    assert client.sandboxes.get(sandbox.sandbox_id).expires_at is None
    assert (listed(state=[SandboxState.PAUSED]), listed(state=[SandboxState.RUNNING])) == (
        [sandbox.sandbox_id],
        [],
    )

    resumed = Sandbox.connect(sandbox.sandbox_id, timeout=1000)
    assert resumed.files.read("kept") == sandbox.files.read("kept") == "still here"
    end = resumed.get_info().end_at
    assert client.sandboxes.get(sandbox.sandbox_id).expires_at is not None
    assert sandbox.connect(timeout=10).get_info().end_at == end
    sandbox.set_timeout(100)
    assert sandbox.get_info().end_at < end


@pytest.mark.slow
def test_a_timeout_ends_a_command_and_kills_or_pauses_a_sandbox(sandbox):
    pausing = Sandbox.create(timeout=1, memory_mb=128, lifecycle={"on_timeout": "pause"})
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 600", timeout=0.2)
    eventually(lambda: not sandbox.commands.list())
    running = sandbox.commands.run("sleep 600", background=True)
    sandbox.set_timeout(0)
    with pytest.raises(e2b.TimeoutException, match="was killed"):
        running.wait()
    eventually(lambda: pausing.get_info().state == SandboxState.PAUSED)
    assert listed() == [pausing.sandbox_id]


def test_commands_have_users_folders_input_and_exit_codes(sandbox):
    commands = sandbox.commands
    assert (
        commands.run("echo $(id -u) $PWD $A", user="root", cwd="/tmp", envs={"A": "é"}).stdout == "0 /tmp é\n"
    )
    with pytest.raises(e2b.CommandExitException) as failed:
        commands.run("echo out; echo err >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "out\n", "err\n")
    for wrong in ({"cwd": "/nowhere"}, {"user": "nowhere"}):
        with pytest.raises(e2b.InvalidArgumentException, match="nowhere"):
            commands.run("true", **wrong)

    first = commands.run("echo before; cat", background=True, stdin=True)
    assert next(iter(first))[0] == "before\n"
    first.disconnect()
    assert [(each.pid, each.args[-1]) for each in commands.list()] == [(first.pid, "echo before; cat")]
    second = commands.connect(first.pid)
    second.send_stdin("one ")
    commands.stream_input(first.pid, ["two ", b"x" * 200_000])
    second.close_stdin()
    assert second.wait().stdout == "one two " + "x" * 200_000

    sleeper = commands.run("sleep 600", background=True)
    assert (sleeper.kill(), sleeper.kill(), commands.list()) == (True, False, [])


@pytest.mark.system
def test_output_that_nobody_read_in_time_is_accounted_for(sandbox):
    unread = sandbox.commands.run("head -c 60000000 /dev/zero", background=True)
    eventually(lambda: not sandbox.commands.list())
    result = unread.wait()
    dropped = sum(map(int, re.findall(r"dropped (\d+) bytes", result.stderr)))
    assert 0 < dropped == 60_000_000 - len(result.stdout)


def test_a_terminal_can_be_resized(sandbox):
    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=31, cols=97))
    sandbox.pty.send_stdin(terminal.pid, b"echo $(tput cols)x$(tput lines); exit\n")
    terminal.wait(on_pty=shown.append)
    assert b"97x31" in b"".join(shown)


def test_files_come_back_as_they_were_sent_in_each_encoding(sandbox):
    files, data = sandbox.files, b"\r\n--" + random.Random(0).randbytes(300_000) + b"\r\n" * 400_000
    sent = {'a/é "1".bin': data, "/tmp/empty": b"", "~/b": b"\r"}
    written = files.write_files([{"path": path, "data": content} for path, content in sent.items()])
    assert [each.path for each in written] == ['/home/user/a/é "1".bin', "/tmp/empty", "/home/user/b"]
    assert {path: files.read(path, "bytes") for path in sent} == sent
    for options in ({"gzip": True}, {}):
        files.write("raw", io.BytesIO(data), **options)
        assert files.read("raw", "bytes") == data


def test_files_are_described_moved_and_refused(sandbox):
    files = sandbox.files
    assert (files.make_dir("a/b"), files.make_dir("a/b")) == (True, False)
    files.write("/tmp/f", "four")
    assert files.rename("/tmp/f", "a/b/g").path == "/home/user/a/b/g"
    sandbox.commands.run("ln -s b/g a/link")
    assert [(each.name, each.type.value, each.symlink_target) for each in files.list("a", depth=2)] == [
        ("b", "dir", None),
        ("g", "file", None),
        ("link", "file", "/home/user/a/b/g"),
    ]
    info = files.get_info("a/b/g")
    assert (info.size, info.permissions, info.owner) == (4, "-rw-r--r--", "user")
    with pytest.raises(SandboxException, match="choose another user"):
        files.write("/etc/mine", "")
    assert files.write("/etc/mine", "", user="root").name == "mine"
    with pytest.raises(e2b.InvalidArgumentException):
        files.remove("")
    files.remove("a")
    files.remove("a")
    with pytest.raises(e2b.FileNotFoundException):
        files.read("a/b/g")


def test_forgotten_watchers_leave_room_for_other_calls(sandbox):
    watcher = sandbox.files.watch_dir("~", recursive=True, include_entry=True)
    sandbox.files.make_dir("d")
    event = eventually(watcher.get_new_events)[0]
    assert (event.name, event.type.value, event.entry.path) == ("d", "create", "/home/user/d")
    for _ in range(15):
        sandbox.files.watch_dir("d")
    with pytest.raises(e2b.RateLimitException, match="16 watchers"):
        sandbox.files.watch_dir("d")
    watcher.stop()
    sandbox.files.watch_dir("d")
    assert sandbox.files.exists("d")


def test_code_keeps_its_state_through_errors_and_timeouts(sandbox):
    done = sandbox.run_code("import os; x = 6; print(os.getcwd(), os.environ['A']); x * 7", envs={"A": "b"})
    assert (done.text, "".join(done.logs.stdout), done.error) == ("42", "/home/user b\n", None)
    error = sandbox.run_code("os.chdir('/tmp'); x / 0").error
    assert (error.name, error.value, "x / 0" in error.traceback) == (
        "ZeroDivisionError",
        "division by zero",
        True,
    )
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("import time; time.sleep(600)", timeout=0.3)
    assert sandbox.run_code("x, os.getcwd()").text == "(6, '/tmp')"
    rich = "class R:\n def _repr_png_(s): return b'png'\n def _repr_json_(s): return {'a': 1}\nR()"
    (result,) = sandbox.run_code(rich).results
    assert (result.png, result.json) == ("cG5n", {"a": 1})


def test_contexts_are_apart_and_can_be_restarted(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    sandbox.run_code("x = 1", context=context)
    assert sandbox.run_code("x").error.name == "NameError"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("import os; os.getcwd(), 'x' in dir()", context=context).text == "('/tmp', False)"
    assert {each.cwd for each in sandbox.list_code_contexts()} == {"/home/user", "/tmp"}
    sandbox.remove_code_context(context)
    with pytest.raises(e2b.NotFoundException):
        sandbox.run_code("1", context=context)


def test_the_async_sdk_watches_what_code_writes():
    async def work():
        async with await AsyncSandbox.create(memory_mb=128) as sandbox:
            events = asyncio.Queue()
            watcher = await sandbox.files.watch_dir("/tmp", events.put_nowait)
            await sandbox.run_code("open('/tmp/new', 'w').close()")
            event = await events.get()
            await watcher.stop()
            return event.name, event.type.value, (await sandbox.commands.run("ls /tmp")).stdout

    assert asyncio.run(work()) == ("new", "create", "new\n")


def test_what_pinfold_lacks_is_refused_by_name(sandbox):
    lacking = {
        "template builds": lambda: e2b.Template.build(e2b.Template().from_base_image(), "mine"),
        "volumes": lambda: e2b.Volume.create("mine"),
        "memory snapshots": sandbox.create_snapshot,
        "network rules": lambda: Sandbox.create(network={"deny_out": ["192.0.2.0/24"]}),
        "auto_resume": lambda: Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True}),
        "metadata on files": lambda: sandbox.files.write("a", "", metadata={"a": "b"}),
        "other languages": lambda: sandbox.run_code("1", language="r"),
        "metrics": sandbox.get_metrics,
    }
    for words, call in lacking.items():
        with pytest.raises(Exception, match=f"Pinfold does not have .*{words}"):
            call()
    assert listed() == [sandbox.sandbox_id]

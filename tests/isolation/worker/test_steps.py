"""A plan on the real worker. It needs only busybox, so the booted guest runs it on cgroup v2 too."""

import msgspec
import pytest

from pinfold.protocols.endings import Ending, StepEnding
from pinfold.protocols.limits import MB
from pinfold.protocols.worker.errors import WorkerError
from pinfold.protocols.worker.replies import MAX_DETAIL_CHARACTERS
from pinfold.protocols.worker.specs import GUEST_USER, SecurityProfile, StoredBlob
from pinfold.protocols.worker.steps import STREAMS, Interactor, Plan, Step, StepResult, interactor_mount
from tests.support.real_worker import FOREVER, RealWorker, create, finish, read, run

SPIN = "while :; do :; done"


def holding(megabytes):
    return f"dd if=/dev/zero of=/dev/null bs={megabytes}M count=1 2>/dev/null"


def step(script, **fields):
    return Step(("sh", "-c", script), "/tmp", **{"memory_mb": 64, "output_bytes": MB} | fields)


def interactor(script, **files):
    return Interactor(("sh", "-c", script), {}, files)


async def start(worker, *steps, inputs=None, **fields):
    box = await create(worker, STREAMS, interactor_mount(GUEST_USER), profile=SecurityProfile.STEPS)
    fields = {"wall_seconds": FOREVER, "head_bytes": 1000, "kept_bytes": 8 * MB} | fields
    return box, await box.spawn("plan", Plan(steps, inputs or {}, {}, **fields))


async def results_of(process):
    lines, exit = await finish(process)
    return msgspec.json.Decoder(StepResult).decode_lines(lines), exit


async def judge(worker, *steps, **fields):
    return await results_of((await start(worker, *steps, **fields))[1])


def endings(results):
    return [result.ending for result in results]


async def test_each_step_has_its_own_streams_and_result_and_they_share_files(worker):
    results, exit = await judge(
        worker,
        step("cat; echo warning >&2; echo kept > file", stdin="in", expect="in"),
        step("cat /dev/stdin file > /dev/stdout; exit 3"),
        step("echo 1 3", expect="in"),
        step("kill -SEGV $$"),
        inputs={"in": b"1 2\r\n"},
    )
    assert [(r.exit_code, r.signal, r.matched, r.stdout.head, r.stderr.head) for r in results] == [
        (0, None, True, b"1 2\r\n", b"warning\n"),
        (3, None, None, b"kept\n", b""),
        (0, None, False, b"1 3\n", b""),
        (None, 11, None, b"", b""),
    ]
    assert (exit.ending, exit.exit_code) == (Ending.EXITED, 1)


async def test_after_a_required_step_fails_the_rest_are_skipped(worker):
    missing = Step(("nothing" * 1000,), "/tmp", 64, MB, required=True)
    results, exit = await judge(worker, step("false"), step("true", required=True), missing, step("true"))
    assert endings(results) == ["exited", "exited", "failed_to_start", "skipped"]
    assert len(results[2].detail) == MAX_DETAIL_CHARACTERS
    assert exit.exit_code == 1


async def test_a_step_is_reported_while_the_next_still_runs(worker):
    box, process = await start(worker, step("echo first"), step("sleep 999"), step("true"))
    assert msgspec.json.decode((await read(process)).data, type=StepResult).stdout.head == b"first\n"
    box.stop(Ending.CANCELLED, None)


async def test_no_result_is_lost_or_moved_wherever_the_plans_time_runs_out(worker):
    steps = [step(f"echo {index}") for index in range(500)]
    for milliseconds in range(20, 40):
        results, exit = await judge(worker, *steps, wall_seconds=milliseconds / 1000)
        assert (len(results), exit.ending) == (len(steps), Ending.TIMEOUT)
        ran = [result for result in results if result.ending != "skipped"]
        assert ran == results[: len(ran)]
        assert [result.stdout.head for result in ran[:-1]] == [b"%d\n" % n for n in range(len(ran) - 1)]


async def test_every_process_of_a_step_is_dead_before_the_next(worker):
    leave = "for i in 1 2 3; do setsid sleep 999 & done; echo /proc/[0-9]*"
    results, exit = await judge(worker, step(leave), step("echo /proc/[0-9]*"))
    assert [len(result.stdout.head.split()) for result in results] == [4, 1]
    assert exit.exit_code == 0


async def test_what_a_step_leaves_in_shared_memory_takes_nothing_from_the_next(worker):
    leave = "mkdir /dev/shm/in; dd if=/dev/zero of=/dev/shm/in/left bs=1M count=8; chmod 0 /dev/shm/in"
    results, exit = await judge(worker, step(leave), step("ls -A /dev/shm"))
    assert (results[1].stdout.head, exit.exit_code) == (b"", 0)


async def test_a_step_has_no_privilege_and_cannot_leave_its_cgroup_or_harm_the_init(worker):
    script = """id -u; id -g; grep -E '^(CapPrm|CapEff|CapAmb|NoNewPrivs)' /proc/self/status | cut -f2
        ls /proc/self/fd | wc -l; kill -9 1 2>/dev/null || echo refused; ls /streams 2>/dev/null
        for file in $(find /sys/fs/cgroup -name cgroup.procs); do (echo 0 > $file) 2>/dev/null && echo left; done"""
    [result], _ = await judge(worker, step(script))
    assert result.stdout.head.decode().split() == ["65532", "65532", *["0" * 16] * 3, "1", "4", "refused"]


async def test_a_sandbox_for_steps_runs_nothing_as_its_root(worker):
    with pytest.raises(WorkerError, match="never as its root"):
        await run(await create(worker, profile=SecurityProfile.STEPS), "true")


async def test_each_limit_ends_its_step_alone(worker):
    results, exit = await judge(
        worker,
        step(f"({SPIN}) & ({SPIN}) & wait", cpu_seconds=0.3),
        step("sleep 999", wall_seconds=0.2),
        step(holding(40), memory_mb=16),
        step("yes", expect="y"),
        step("yes >&2"),
        step("dd if=/dev/zero of=/dev/shm/all bs=1M", memory_mb=32),
        step("f() { f | f & }; f; exec sleep 999", wall_seconds=0.5),
        step("true"),
        inputs={"y": b"y"},
    )
    assert endings(results)[:6] == [
        "cpu_limit",
        "timeout",
        "out_of_memory",
        *["output_limit"] * 2,
        "out_of_memory",
    ]
    assert results[0].usage.cpu_ms >= 300
    assert (results[3].stdout.size, results[3].matched, results[4].stderr.size) == (MB, False, MB)
    assert results[-1].passed
    assert (exit.ending, exit.exit_code) == (Ending.EXITED, 1)


async def test_a_step_may_use_all_of_the_sandboxs_memory_and_write_exactly_its_limit(worker):
    results, exit = await judge(worker, step(holding(125), memory_mb=128), step(f"head -c {MB} /dev/zero"))
    assert exit.exit_code == 0, results


async def test_a_peak_is_the_steps_own_and_leaves_out_files(worker):
    write = "dd if=/dev/zero of=file bs=64k count=640 2>/dev/null"
    results, exit = await judge(
        worker, step(holding(40)), step("true"), step(write), step(f"rm file; {write}; rm file")
    )
    large, *small = (result.usage.peak_memory_bytes / MB for result in results)
    assert 39 < large < 43
    assert max(small) < 4
    assert exit.usage.peak_memory_bytes == results[0].usage.peak_memory_bytes


async def test_stdin_is_a_file_that_cannot_be_changed_and_takes_none_of_the_disk(worker, real):
    script = (
        "stat -Lc '%F %s' /dev/stdin; (echo x > /dev/stdin) 2>/dev/null || echo refused; sleep 0.3; tail -c 3"
    )
    large = StoredBlob(real.add_blob(bytes(70 * MB) + b"end"))
    inputs = {"large": large, "small": b"the end"}
    results, exit = await judge(worker, *(step(script, stdin=key) for key in inputs), inputs=inputs)
    assert [result.stdout.head for result in results] == [
        b"regular file %d\nrefused\nend" % size for size in (70 * MB + 3, 7)
    ]
    assert exit.exit_code == 0


@pytest.mark.parametrize("is_interactive", [False, True])
async def test_each_step_gets_a_cgroup_that_was_never_used_and_they_do_not_pile_up(worker, is_interactive):
    names = "grep -o 'step-[0-9]*' | sort -u"
    show = f"cat /proc/self/cgroup | {names}; find /sys/fs/cgroup -type d | {names}"
    each = step(f"({show}) >&2", interactor=interactor("cat") if is_interactive else None, memory_mb=32)
    results, _ = await judge(worker, *[each] * 6)
    seen = [result.stderr.head.split() for result in results]
    assert len({own for own, *_ in seen}) == 6
    # Beside its own, a step may see the last one's and the next one's, or its interactor's.
    assert all(own in there and len(there) <= 3 for own, *there in seen)


async def test_long_streams_are_compared_whole_and_kept_while_there_is_room(worker, real):
    answer = "".join(f"{number}\n" for number in range(1, 300_001)).encode()
    inputs = {"answer": StoredBlob(real.add_blob(answer))}
    steps = [
        step(f"seq {last}", expect="answer", output_bytes=4 * MB) for last in (300_000, 299_999, 300_000)
    ]
    box, process = await start(worker, *steps, inputs=inputs, kept_bytes=2 * len(answer))
    results, _ = await results_of(process)
    assert [(r.matched, r.stdout.in_file) for r in results] == [
        (True, True),
        (False, True),
        (True, False),
    ]
    assert (results[2].stdout.head, results[2].stdout.size) == (answer[:1000], len(answer))
    assert await box.read_file(STREAMS.path, "0.stdout", 4 * MB) == answer
    assert len(await box.list_files(STREAMS.path, "", 10)) == 2


@pytest.mark.parametrize(
    ("script", "fields", "ending"),
    [
        ("sleep 999", {"wall_seconds": 1}, "timeout"),
        ("for name in a b; do dd if=/dev/zero of=$name bs=1M count=40; done", {}, "out_of_disk"),
    ],
)
async def test_the_sandboxs_own_limits_end_the_plan(worker, script, fields, ending):
    results, exit = await judge(worker, step(script), step("true"), **fields)
    assert (endings(results), exit.ending) == ([ending, "skipped"], ending)
    assert ending != "timeout" or "the run's limit of 1 second." in results[0].detail


async def test_a_stop_ends_the_step_that_runs_and_keeps_the_results_so_far(worker):
    box, process = await start(worker, step("true"), step("sleep 999"), step("true"))
    await read(process)
    box.stop(Ending.CANCELLED, None)
    results, exit = await results_of(process)
    assert endings(results) in (["exited", "cancelled", "skipped"], ["exited", "skipped", "skipped"])
    assert exit.ending is Ending.CANCELLED


async def test_an_interactor_talks_with_its_step_which_cannot_reach_it(worker):
    solution = """read question; kill -9 -1 2>/dev/null; ls /interactor; cat /interactor/secret /dev/shm/note
        echo /proc/[0-9]* | wc -w >&2; echo $((question * 2))"""
    asking = f"{holding(30)}; echo note > /dev/shm/note; cat secret; read answer; echo got $answer >&2"
    [result, after], exit = await judge(
        worker,
        step(solution, interactor=interactor(asking, secret="secret")),
        step("true", interactor=interactor("ls -A >&2")),
        inputs={"secret": b"21\n"},
    )
    assert result.interactor.stderr.head == b"got 42\n"
    assert result.stderr.head.count(b"Permission denied") == 3
    assert int(result.stderr.head.split()[-1]) <= 3
    assert result.usage.peak_memory_bytes < 10 * MB < result.interactor.usage.peak_memory_bytes
    assert (after.interactor.stderr.head, exit.exit_code) == (b"", 0)


async def test_either_side_may_end_first_and_a_deadlock_is_a_timeout(worker):
    (crashed, rejected, stuck), exit = await judge(
        worker,
        step("setsid sleep 999 & exit 5", interactor=interactor("cat; seq 50000; exit 43")),
        step("cat; echo late; exit 1", interactor=interactor("exit 43")),
        step("read question", wall_seconds=0.3, interactor=interactor("read answer")),
    )
    assert (crashed.exit_code, crashed.interactor.exit_code, crashed.interactor_ended_first) == (5, 43, False)
    assert (rejected.stdout.head, rejected.interactor.exit_code, rejected.interactor_ended_first) == (
        b"late\n",
        43,
        True,
    )
    assert (stuck.ending, stuck.interactor.ending) == (StepEnding.TIMEOUT, StepEnding.EXITED)
    assert exit.exit_code == 1


@pytest.mark.slow
async def test_steps_run_on_runc_too():
    with RealWorker("runc") as runc:
        async with runc.connected() as worker:
            results, _ = await judge(worker, step(holding(40), memory_mb=16), step("echo /proc/[0-9]*"))
    assert (endings(results), len(results[1].stdout.head.split())) == (["out_of_memory", "exited"], 1)

"""What ordinary programs expect holds for steps too. It needs only busybox, so the booted guest can run it."""

import tarfile

import pytest

from pinfold.protocols.limits import MB
from pinfold.protocols.worker.specs import GUEST_USER, File, SecurityProfile
from pinfold.protocols.worker.steps import STREAMS, Plan, Step, interactor_mount, interactor_user
from tests.isolation.worker.test_steps import interactor, results_of, step
from tests.support.images import entry, pack, tar
from tests.support.real_worker import FOREVER, busybox, create, run


def with_user(real, user):
    base = busybox()
    accounts = tar(
        entry("etc/passwd", b"app:x:%d:1600::/home/app:/bin/sh\n" % user),
        entry("etc/group", b"app:x:1600:\ntools:x:44:app\n"),
        entry("opt", gid=44, type=tarfile.DIRTYPE, mode=0o750),
        entry("opt/tool", b"#!/bin/sh\nid -u; id -G\n"),
    )
    programs = base.read(next(iter(base.blobs)))
    return real.add_image(pack(base=None, layers=[programs, accounts], compression="", User="app"))


async def judge(worker, *steps, files=(), **fields):
    box = await create(worker, STREAMS, interactor_mount(GUEST_USER), profile=SecurityProfile.STEPS, **fields)
    await box.put(files)
    results, _ = await results_of(await box.spawn("plan", Plan(steps, {"key": b"42"}, {}, FOREVER, 1000, MB)))
    return results


@pytest.mark.parametrize("user", [1500, interactor_user(GUEST_USER)])
async def test_a_step_runs_as_the_images_user_and_its_interactor_never_does(real, worker, user):
    own, talk = await judge(
        worker,
        step("echo more >> given && touch new && /opt/tool"),
        step(
            "read _; cat /interactor/key",
            interactor=interactor("(id -u; cat key) >&2; echo; cat >&2", key="key"),
        ),
        files=[File("/tmp", "given", b"", 0o644, GUEST_USER)],
        image=with_user(real, user),
        as_image_user=True,
    )
    assert own.stdout.head.split() == [b"%d" % user, b"1600", b"44"]
    its_user, key = talk.interactor.stderr.head.split()
    assert (int(its_user) in (0, user), key) == (False, b"42")
    assert b"Permission denied" in talk.stderr.head


async def test_the_images_user_plays_no_part_unless_it_is_asked_for(real, worker):
    box = await create(worker, image=with_user(real, 1500))
    assert (await run(box, "id -u; id -G")).split() == [b"65532"] * 2


async def test_a_step_counts_the_shapes_processors_and_its_holes_are_free(worker):
    script = "cat /sys/devices/system/cpu/online; echo $GOMAXPROCS $OMP_NUM_THREADS; truncate -s 1024G sparse"
    [result] = await judge(worker, step(script, env={"OMP_NUM_THREADS": "7"}))
    assert (result.exit_code, result.stdout.head.split()) == (0, [b"0", b"1", b"7"])


async def test_a_script_with_crlf_is_named_as_the_cause(worker):
    write = step(r"printf '#!/bin/sh\r\necho\r\n' > script; chmod +x script")
    _, result = await judge(worker, write, Step(("./script",), "/tmp", 64, MB))
    assert (result.ending, "(CRLF) line endings" in result.detail) == ("failed_to_start", True)


async def test_a_step_finds_its_own_memory_limit_where_runtimes_look_for_it(worker):
    # As .NET does: the kind of filesystem tells the version.
    script = """cd /sys/fs/cgroup; touch new 2>/dev/null && echo writable
        case $(stat -f -c %t .) in
            1021994) cat memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)/memory.limit_in_bytes ;;
            63677270) cat .$(sed -n 's/^0:://p' /proc/self/cgroup)/memory.max ;;
        esac"""
    [result] = await judge(worker, step(script, memory_mb=48))
    assert result.stdout.head == b"%d\n" % (48 * MB)

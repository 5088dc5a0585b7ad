"""What the init's report and the cgroup's counts say of how a process ended."""

import errno
import os
import signal
from dataclasses import replace

from pinfold.isolation.worker.control import Kind, Message
from pinfold.protocols.endings import Ending, Exit, duration
from pinfold.protocols.worker.specs import ProcessSpec

#: The errors for a shortage of the account's processes or the host's open files. A program can cause a launch's other
#: errors.
_SHORTAGES = (errno.EAGAIN, errno.ENFILE)


def interpret(status: int | None, oom_kills: int, *, own_oom: bool, survives_oom_kills: bool) -> Exit:
    """The ending of a process that nobody stopped. `status` is its wait status, if the init lived to report it."""
    if status is None:
        found = Exit(Ending.LOST, detail="The sandbox was killed from outside.")
    elif os.WIFSIGNALED(status):
        found = Exit(Ending.SIGNALED, signal=os.WTERMSIG(status))
    else:
        found = Exit(Ending.EXITED, exit_code=os.WEXITSTATUS(status))
    # A shell passes on a child's death by SIGKILL as 137.
    killed = status is None or found.signal == signal.SIGKILL or found.exit_code == 128 + signal.SIGKILL
    if oom_kills and (killed or not survives_oom_kills):
        if own_oom:
            return replace(found, ending=Ending.OUT_OF_MEMORY, detail="It used all of its memory.")
        return Exit(Ending.LOST, detail="The host ran out of memory, and the kernel killed the guest.")
    return found


def failed_launch(spec: ProcessSpec, report: Message) -> Exit:
    what = {
        Kind.NOT_CONFINED: "give the process its user and its limits",
        Kind.NO_FOLDER: f"enter {spec.cwd!r}",
        Kind.NO_PROGRAM: f"run {spec.argv[0]!r}",
    }[Kind(report.kind)]
    detail = f"Could not {what}: {os.strerror(report.value)}."
    return Exit(Ending.FAILED_TO_START, detail=detail, host_fault=report.value in _SHORTAGES)


def timeout(seconds: float) -> Exit:
    return Exit(Ending.TIMEOUT, detail=f"It was still running after {duration(seconds)}.")

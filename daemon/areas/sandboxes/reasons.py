"""Why a kept sandbox is not running."""

from typing import NamedTuple

from pinfold.protocols.api.sandboxes import Sandbox, SandboxState
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.problems import Problem


class Reason(NamedTuple):
    code: str
    detail: str


PAUSED = Reason("paused", "It was paused on request.")
REMOVED = Reason("removed", "It was removed on request.")
IDLE = Reason("idle", "No call came for its idle_seconds.")
EXPIRED = Reason("expired", "It reached its timeout.")
STOPPED = Reason("stopped", "The daemon was stopped.")
MOVED = Reason("moved", "Its worker is being drained, so it goes on at another.")
RETENTION = Reason("retention", "It stayed paused for longer than the operator keeps files.")
_INTERRUPTED = "interrupted"
_UNSAVED = "Its files could not be saved."

#: The codes of a sandbox that paused by itself with all of its files. The next call resumes it.
UNASKED = (IDLE.code, STOPPED.code, MOVED.code, _INTERRUPTED)


def after(exit: Exit, asked: Reason | None, *, saved: bool, served: bool) -> Reason:
    """Return why a sandbox is not running, once its run has ended with `exit`.

    `asked` is why it was being stopped, if it was. `served` is whether it took calls.
    """
    if exit.ending is Ending.FAILED_TO_START:
        return Reason(exit.ending.value, exit.detail or "")
    if exit.ending in (Ending.EXITED, Ending.CANCELLED) and (saved or not served):
        return asked or Reason(PAUSED.code, "Its run was cancelled.")
    if saved:
        return asked or Reason(_INTERRUPTED, f"{exit.detail} Its files were saved.")
    return Reason("lost", f"{exit.detail or _UNSAVED} What it wrote since it last started is gone.")


def not_running(view: Sandbox) -> Problem:
    why = view.reason.detail if view.reason else ""
    if view.state is SandboxState.ENDED:
        return Problem(409, "sandbox_ended", f"The sandbox has ended. {why} Create a new one.")
    if view.state is SandboxState.PAUSED:
        return Problem(409, "sandbox_paused", f"The sandbox is paused. {why} Resume it first.")
    why = view.waiting_for.detail if view.waiting_for else "It is still starting or saving its files."
    return Problem(409, "sandbox_not_ready", f"The sandbox is not ready. {why} Try again.", retry_after=5)

"""The states of a run, and every way from one to another. The manual's diagram is drawn from this table."""

from enum import StrEnum
from typing import NamedTuple

from pinfold.protocols.api.runs import RunState


class Change(StrEnum):
    LEASE = "lease"
    WITHDRAW = "withdraw"
    ATTACH = "attach"
    RETRY = "retry"
    DEFER = "defer"
    FINISH = "finish"


class Transition(NamedTuple):
    target: RunState
    when: str


TRANSITIONS = {
    (RunState.QUEUED, Change.LEASE): Transition(RunState.RUNNING, "there is room"),
    (RunState.QUEUED, Change.WITHDRAW): Transition(RunState.FINISHED, "cancelled, or it cannot start"),
    (RunState.RUNNING, Change.ATTACH): Transition(RunState.RUNNING, "the daemon started again"),
    (RunState.RUNNING, Change.RETRY): Transition(RunState.QUEUED, "lost, with attempts left"),
    (RunState.RUNNING, Change.DEFER): Transition(RunState.QUEUED, "the host failed before the launch"),
    (RunState.RUNNING, Change.FINISH): Transition(RunState.FINISHED, "the attempt ended"),
}


def after(state: RunState, change: Change) -> RunState:
    """Raises ValueError for a change that the table lacks."""
    if (state, change) not in TRANSITIONS:
        raise ValueError(f"a run that is {state} cannot {change}")
    return TRANSITIONS[state, change].target


def diagram() -> str:
    """Draw the table of transitions as a Mermaid diagram."""
    arrows = [f"{state} --> {to.target}: {change} ({to.when})" for (state, change), to in TRANSITIONS.items()]
    return "\n    ".join(["stateDiagram-v2", "direction LR", f"[*] --> {RunState.QUEUED}: admit", *arrows])

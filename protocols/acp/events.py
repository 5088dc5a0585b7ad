"""What a session's log holds, and how a turn and a session can end."""

from dataclasses import dataclass
from enum import StrEnum

from pinfold.protocols.acp.framing import dump
from pinfold.protocols.endings import Ending, Exit
from pinfold.protocols.problems import Problem

STARTED = "session.started"
READY = "session.ready"
ENDED = "session.ended"
#: The data of these two is the JSON-RPC message itself.
SENT = "acp.sent"
RECEIVED = "acp.received"
STDERR = "agent.stderr"
NOISE = "agent.noise"
TURN_STARTED = "turn.started"
TURN_ENDED = "turn.ended"
PERMISSION_REQUESTED = "permission.requested"
PERMISSION_RESOLVED = "permission.resolved"
MODEL_ERROR = "model.error"
TOOL_UNAVAILABLE = "tool.unavailable"
EGRESS_REFUSED = "egress.refused"
#: Someone ran a command, or reached a file or a port, beside the agent.
ACCESSED = "session.accessed"

#: A type, and its data as JSON text on one line.
Record = tuple[str, str]


class TurnOutcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    FAILED = "failed"
    TIMEOUT = "timeout"
    LOST = "lost"


class Reason(StrEnum):
    """Why a session ended."""

    CLOSED = "closed"
    IDLE_TIMEOUT = "idle_timeout"
    TOTAL_TIMEOUT = "total_timeout"
    HANDSHAKE_FAILED = "handshake_failed"
    UNRESPONSIVE = "unresponsive"
    OUTPUT_LIMIT = "output_limit"
    EXITED = "exited"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    FAILED_TO_START = "failed_to_start"
    LOST = "lost"


@dataclass(frozen=True, slots=True)
class End:
    reason: Reason
    detail: str
    #: What becomes of a turn that is still open.
    turn: TurnOutcome = TurnOutcome.FAILED


CLOSED = End(Reason.CLOSED, "The session was closed.", TurnOutcome.CANCELLED)


def ended(why: str) -> Problem:
    """Make the error for a call to a session that has ended."""
    return Problem(409, "session_ended", f"{why} Open a new session, or resume this one.")


def end_of(exit: Exit) -> End:
    """The end of a session whose sandbox stopped without being asked to by the conversation."""
    match exit.ending:
        case Ending.EXITED:
            return End(Reason.EXITED, f"The agent exited with status {exit.exit_code}.")
        case Ending.SIGNALED:
            return End(Reason.EXITED, f"The agent was killed by signal {exit.signal}.")
        case Ending.OUT_OF_MEMORY:
            return End(Reason.OUT_OF_MEMORY, "The agent ran out of memory; give it a larger shape.")
        case Ending.OUT_OF_DISK:
            return End(Reason.OUT_OF_DISK, exit.describe("The agent"))
        case Ending.TIMEOUT:
            return End(Reason.TOTAL_TIMEOUT, "The session reached its time limit.", TurnOutcome.TIMEOUT)
        case Ending.FAILED_TO_START:
            return End(Reason.FAILED_TO_START, exit.describe("The agent"))
        case Ending.LOST:
            return End(Reason.LOST, exit.detail or "The sandbox was lost.", TurnOutcome.LOST)
        case Ending.CANCELLED:
            return CLOSED


def turn_ended(turn: int, outcome: TurnOutcome, stop_reason: str | None, detail: str | None) -> Record:
    return TURN_ENDED, dump({"turn": turn, "outcome": outcome, "stop_reason": stop_reason, "detail": detail})


def last_records(end: End, open_turn: int | None) -> list[Record]:
    """Return the records that close a log. They need nothing from memory, so a restarted daemon writes the same."""
    records = [] if open_turn is None else [turn_ended(open_turn, end.turn, None, end.detail)]
    return [*records, (ENDED, dump({"reason": end.reason, "detail": end.detail}))]

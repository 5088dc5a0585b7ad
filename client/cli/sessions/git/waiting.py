"""Waiting for a clone or a bundle, which are runs."""

import math
import time
from contextlib import suppress

from pinfold.cli import terminal
from pinfold.client import Client
from pinfold.protocols.api.runs import Run
from pinfold.protocols.problems import Problem

POLL_SECONDS = 1
LOG_LINES = 10


def evidence_of(client: Client, run: Run, code: str, patience: float = math.inf) -> dict[str, str]:
    """Wait for a run to succeed, and return each file's digest. Give up if it is queued over `patience` seconds."""
    said, deadline = None, time.monotonic() + patience
    try:
        while (run := client.runs.get(run.id, wait=POLL_SECONDS)).outcome is None:
            if run.waiting_for and time.monotonic() > deadline:
                raise Problem(503, code, f"It waited too long in the queue. {run.waiting_for.detail}")
            if run.waiting_for and run.waiting_for.detail != said:
                terminal.note(f"pinfold: queued. {(said := run.waiting_for.detail)}")
    finally:
        if run.outcome is None:
            with suppress(Problem):
                client.runs.cancel(run.id)
    if run.outcome.ending != "exited" or run.outcome.exit_code:
        why = run.outcome.detail or f"The run {run.id} ended as {run.outcome.ending}."
        log = client.runs.log(run.id).decode(errors="replace").splitlines()
        raise Problem(422, code, "\n".join([why, *log[-LOG_LINES:]]))
    return {file.path: file.content_hash for file in run.evidence}

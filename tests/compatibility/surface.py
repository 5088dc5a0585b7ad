"""What Pinfold offers to programs, as one fact a line: `AREA SUBJECT VERB [DETAIL]`.

`python -m tests.compatibility.surface` writes the release's facts to `released.txt`. Each must stay true, and new
ones are welcome, but for these verbs on a subject that was released:

- `needs`: a required parameter, flag or key. A released caller does not send a new one.
- `gives`: a form that a reply may take. The released client refuses any other.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

from tests.compatibility import schemas
from tests.support import release
from tests.support.daemon import Daemon

PINNED = Path(__file__).with_name("released.txt")


def facts_of(daemon, *options):
    """Of a running daemon, and of the install that it runs from."""
    script = [sys.executable, "-P", Path(__file__).with_name("installed.py"), *options]
    found = json.loads(subprocess.check_output(script, env=daemon.environment() | daemon.env))
    return {
        *found["facts"],
        *schemas.config_facts(found["config"], found["config"]["$defs"]),
        *schemas.api_facts(daemon.http().get("/openapi.json").json()),
    }


def pinned():
    return {line for line in PINNED.read_text().splitlines() if not line.startswith("#")}


def _subject(fact):
    return " ".join(fact.split()[:2])


def _without_place(fact):
    return re.sub(r" at \d+$", "", fact)


def _kept_by(fact):
    """An optional parameter serves those who had to give it, and a positional one those who name it."""
    forms = {fact, _without_place(fact)}
    return {*forms, *(form.replace(" takes ", " needs ") for form in forms), f"{_subject(fact)} exists"}


def breaks(released, today):
    """Each way in which `today` fails a program that was written for `released`."""
    kept = {each for fact in today for each in _kept_by(fact)}
    # A field that could be null or left out may come to be always there.
    gone = [fact for fact in released - kept if not fact.endswith((" gives null", " gives nothing"))]
    subjects, known = set(map(_subject, released)), set(map(_without_place, released))
    new = [
        fact
        for fact in today
        if fact.split()[2] in ("needs", "gives")
        and _subject(fact) in subjects
        and _without_place(fact) not in known
    ]
    return sorted([*(f"gone: {fact}" for fact in gone), *(f"new: {fact}" for fact in new)])


if __name__ == "__main__":
    with Daemon(env=release.environment(), fresh=True) as released:
        facts = facts_of(released.start(), "--defined")
    header = f"# What {release.COMMIT} offered. `python -m tests.compatibility.surface` writes this file."
    PINNED.write_text("\n".join([header, *sorted(facts)]) + "\n")

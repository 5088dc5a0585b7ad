"""Work of every kind for a daemon that keeps being killed. Each piece checks all that became of it.

A request that gets no answer is sent again with the same idempotency key, as a careful user would.
"""

import hashlib
import io
import secrets
import tarfile
import time
from itertools import pairwise

from pinfold import Unreachable
from pinfold.protocols.problems import Problem
from tests.support.agents import SCRIPTED_AGENT, of_type, published, release_of, said, verified_profile

#: What takes longer than this has hung.
PATIENCE_SECONDS = 120
RETRY_SECONDS = 0.1
CHECK_ATTEMPTS = 3

#: Every line begins with a word of this one execution, so a second execution cannot pass for the first.
COMMAND = """
read word < /proc/sys/kernel/random/uuid
i=0
while [ $i -lt $LINES ]; do echo "$word $i" >&$((1 + i % 2)); i=$((i + 1)); sleep $PAUSE; done
[ -z "$FED" ] || echo "$word $(cat - data | sha256sum | cut -c-64)"
exit $STATUS
"""
CHECKER = """
import json, os, time
key, lines, pause = json.load(open("/input/manifest.json"))["submission"]["summary_md"].split()
word = os.urandom(8).hex()
os.makedirs("/output/evidence", exist_ok=True)
open("/output/evidence/key", "a").write(key)
for i in range(int(lines)):
    print(word, i)
    time.sleep(float(pause))
json.dump({"result": "verified", "findings": [key]}, open("/output/result.json", "w"))
"""
TURN = """
import time
with open("/workspace/journal", "a") as journal:
    journal.write("{turn}\\n")
say("wrote {turn}\\n")
for i in range({lines}):
    say(f"{turn}.{{i}}\\n")
    sys.stdout.flush()
    print(f"{turn}.{{i}}", file=sys.stderr)
    time.sleep({pause})
    if i % 4 == 3:
        reply = ask(f"{turn}.{{i}}")
        say(f"{{reply['id']}} {{reply['result']['outcome']['optionId']}}\\n")
"""
STAGES = ("first", "second")


def persist(call, *arguments, **options):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return call(*arguments, **options)
        except Unreachable:
            assert time.monotonic() < deadline, "the daemon never came back"
            time.sleep(RETRY_SECONDS)


def _await_end(get, work_id):
    """A daemon that restarts ends a wait early."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (work := persist(get, work_id, wait=PATIENCE_SECONDS)).state != "finished":
        assert time.monotonic() < deadline, work
        time.sleep(RETRY_SECONDS)
    return work


def _download(call, *arguments):
    return persist(lambda: b"".join(call(*arguments)))


def _pace(random):
    """A number of lines, and the pause after each. Some work ends at once, and some outlasts a restart."""
    return random.choice([(1, 0), (1, 0), (4, 0.01), (4, 0.03), (8, 0.02), (8, 0.08), (12, 0.2)])


def _option(permission):
    return ("allow", "reject")[permission % 2]


def _tar(name, content):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        member = tarfile.TarInfo(name)
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))
    return out.getvalue()


def _check_stream(events):
    assert [event.id for event in events] == list(range(1, len(events) + 1)), events
    assert len(of_type(events, "finished")) == 1, events
    assert events[-1].type == "finished", events


def _check_lines(found, expected, whole):
    assert found == (expected if whole else expected[: len(found)]), (found, expected)


class MixedWork:
    def __init__(self, client, may_be_lost):
        """`may_be_lost` says whether a kill explains the loss of an attempt."""
        self.client = client
        #: An argument of every guest.
        self.marker = secrets.token_hex(8)
        #: Each finished run, once it has been checked.
        self.runs = []
        self._may_be_lost = may_be_lost
        release = release_of(SCRIPTED_AGENT)
        release["args"].append(self.marker)
        self._agent = published(client, verified_profile(client, release))
        contract = {
            "name": "stages",
            "result_kind": "pass_fail",
            "stages": [{"key": key, "implementation": "check.py"} for key in STAGES],
            "conformance_fixtures": [
                {"name": key, "stage_key": key, "summary_md": "0 0 0", "expected": {"result": "verified"}}
                for key in STAGES
            ],
        }
        client.contracts.upload({"contract": contract, "files": {"check.py": {"text": CHECKER}}}, wait=120)

    def _once(self):
        return self.client.idempotent(secrets.token_hex(8))

    def _finished(self, run_id, max_attempts):
        """The run and its events, once it has one outcome and has lost no attempt without cause."""
        run = _await_end(self.client.runs.get, run_id)
        events = persist(lambda: list(self.client.runs.events(run_id)))
        _check_stream(events)
        # A lease is given back if the worker dies before its guest is launched. Nothing can have come of it.
        given_back = [one for one, then in pairwise(events) if (one.type, then.type) == ("started", "queued")]
        kept = [event for event in events if event not in given_back]
        *earlier, last = run.attempts
        assert [data["attempt"] for data in of_type(kept, "started")] == [a.id for a in run.attempts], run
        assert [data["attempt"] for data in of_type(events, "lost")] == [a.id for a in earlier], run
        assert all(attempt.ending == "lost" for attempt in earlier), run
        assert last.ending == run.outcome.ending == events[-1].data["ending"], run
        assert len(run.attempts) == max_attempts if last.ending == "lost" else len(earlier) < max_attempts, (
            run
        )
        for attempt in run.attempts:
            assert attempt.ending != "lost" or self._may_be_lost(attempt), (run, of_type(events, "lost"))
        self.runs.append(run)
        return run, events

    def _check_logs(self, run, events, lines):
        logs = []
        for event in events:
            if event.type == "started":
                logs.append("")
            elif event.type == "queued" and logs:
                assert logs.pop() == "", run
            elif event.type == "output":
                logs[-1] += event.data["text"]
        for attempt, log in zip(run.attempts, logs, strict=True):
            word = log.partition(" ")[0]
            _check_lines(log, "".join(f"{word} {line}\n" for line in lines), attempt.ending != "lost")
        assert persist(self.client.runs.log, run.id).decode() == logs[-1], run

    def command(self, random):
        (count, pause), retries, status = _pace(random), random.choice([0, 2]), random.randrange(3)
        lines, env = list(range(count)), {"LINES": str(count), "PAUSE": str(pause), "STATUS": str(status)}
        request = {"kind": "command", "command": ["sh", "-c", COMMAND, self.marker], "env": env}
        if random.random() < 0.5:
            # The larger input does not fit a pipe, so it is still being fed while the lines are printed.
            stdin, data = (random.randbytes(random.choice([10, 50_000])).hex() for _ in range(2))
            request |= {"stdin": {"text": stdin}, "files": [{"filename": "data", "text": data}]}
            env["FED"] = "yes"
            lines.append(hashlib.sha256((stdin + data).encode()).hexdigest())
        run = persist(self._once().runs.submit, request | {"retries": retries})
        run, events = self._finished(run.id, 1 + retries)
        assert (run.outcome.ending, run.outcome.exit_code) in (("exited", status), ("lost", None)), run
        self._check_logs(run, events, lines)

    def _judged(self, run_id, key, count):
        run, events = self._finished(run_id, CHECK_ATTEMPTS)
        self._check_logs(run, events, range(count))
        if run.outcome.ending == "lost":
            assert run.verdict.result == "error", run
        else:
            assert (run.verdict.result, run.verdict.findings) == ("verified", [key]), run
            assert _download(self.client.runs.evidence, run.id, "key") == key.encode(), run
        return run.verdict.result

    def check(self, random):
        key, (count, pause) = random.randbytes(8).hex(), _pace(random)
        request = {"kind": "check", "script": CHECKER, "summary_md": f"{key} {count} {pause}"}
        self._judged(persist(self._once().runs.submit, request).id, key, count)

    def verification(self, random):
        key, (count, pause), client = random.randbytes(8).hex(), _pace(random), self.client
        request = {"contract": "stages", "summary_md": f"{key} {count} {pause}"}
        job = persist(self._once().verifications.submit, request)
        job = _await_end(client.verifications.get, job.id)
        events = persist(lambda: list(client.verifications.events(job.id)))
        _check_stream(events)
        results = [self._judged(stage.run_id, key, count) for stage in job.stages]
        assert results in (["verified", "verified"], ["verified", "error"], ["error"]), job
        assert job.result == results[-1], job
        told = [(data["stage_key"], data["result"]) for data in of_type(events, "stage")]
        assert told == list(zip(STAGES, results, strict=False)), events
        assert len(persist(client.runs.list, job=job.id).items) == len(results), job

    def session(self, random):
        sessions, seed = self.client.sessions, random.randbytes(8)
        blob = persist(self.client.blobs.upload, _tar("seed", seed)).blob
        session = persist(self._once().sessions.create, {"agent": self._agent, "workspace": {"blob": blob}})
        seen, turns = [], []

        def follow(until):
            for event in sessions.events(session.id, after=len(seen)):
                seen.append(event)
                if event.type == "permission.requested":
                    self._answer(session.id, event.data["permission"])
                if event.type == until:
                    return

        persist(follow, "session.ready")
        for turn in range(1, random.randint(1, 6)):
            count, pause = _pace(random)
            code = TURN.format(turn=turn, lines=count, pause=pause)
            try:
                assert persist(self._once().sessions.prompt, session.id, code).turn == turn, session.id
            except Problem as problem:
                if problem.code != "session_ended":
                    raise
                break
            turns.append(count)
            persist(follow, "turn.ended")
        persist(sessions.close, session.id)
        run, events = self._finished(session.id, 1)
        assert seen == events[: len(seen)], session.id
        self._check_session(run, events, turns, seed)

    def _answer(self, session_id, permission):
        try:
            persist(self.client.sessions.answer, session_id, permission, _option(permission))
        except Problem as problem:
            if problem.code not in ("already_answered", "session_ended"):
                raise

    def _check_session(self, run, events, turns, seed):
        """`turns` has the number of lines of each acknowledged prompt."""
        lost, numbers = run.outcome.ending == "lost", list(range(1, len(turns) + 1))
        assert [end["reason"] for end in of_type(events, "session.ended")] == [
            "lost" if lost else "closed"
        ], run
        for kind in ("session.started", "session.ready"):
            _check_lines([e.type for e in events if e.type == kind], [kind], not lost)
        assert [data["turn"] for data in of_type(events, "turn.started")] == numbers, (run, events[-9:])
        ends = [(data["turn"], data["outcome"]) for data in of_type(events, "turn.ended")]
        completed = [(turn, "completed") for turn in numbers]
        assert ends == completed or (lost and ends == [*completed[:-1], (len(turns), "lost")]), (run, ends)

        words, stderr, asked = [], [], 0
        for turn, count in enumerate(turns, 1):
            words.append(f"wrote {turn}")
            for i in range(count):
                words.append(f"{turn}.{i}")
                stderr.append(f"{turn}.{i}")
                if i % 4 == 3:
                    words.append(f"{turn}.{i} {_option(asked := asked + 1)}")
        heard = said(events).splitlines()
        _check_lines(heard, words, ends == completed)
        _check_lines([data["text"] for data in of_type(events, "agent.stderr")], stderr, not lost)
        for kind in ("permission.requested", "permission.resolved"):
            _check_lines(
                [d["permission"] for d in of_type(events, kind)], list(range(1, asked + 1)), not lost
            )

        if of_type(events, "session.started"):
            with tarfile.open(fileobj=io.BytesIO(_download(self.client.sessions.workspace, run.id))) as tar:
                files = {member.name: tar.extractfile(member).read() for member in tar if member.isfile()}
            assert files["seed"] == seed, run
            journal = list(map(int, files.get("journal", b"").split()))
            _check_lines(journal, numbers, not lost)
            assert len(journal) >= sum(line.startswith("wrote") for line in heard), (run, journal)

"""The work of mixed_work.py, with runs in steps and kept sandboxes as well."""

import time
from itertools import pairwise

from pinfold import Unreachable
from pinfold.protocols.problems import Problem
from tests.support.agents import of_type
from tests.support.mixed_work import PATIENCE_SECONDS, RETRY_SECONDS, MixedWork, persist
from tests.support.sandboxes import LIMITS

#: Each step adds its number to a file, so one that ran twice, or in another attempt's sandbox, would show.
STEP = "echo $NUMBER >> journal; sleep $PAUSE; cat journal -"
#: The command is written down before it is answered.
ENTRY = 'echo "$WORD" >> journal; sleep $PAUSE; cat journal'
#: A call that is cut off may or may not have been carried out.
_CUT_OFF = ("call_interrupted", "sandbox_not_ready", "sandbox_paused")


class FleetWork(MixedWork):
    def __init__(self, client, may_be_lost):
        super().__init__(client, may_be_lost)
        #: For each time that a sandbox was resumed, whether that was on another worker.
        self.moves = []

    def steps(self, random):
        retries, pause = random.choice([0, 2]), random.choice([0, 0, 0.02, 0.3])
        # The larger input is too long for a step's result, so the output is fetched as a file.
        inputs = [
            random.randbytes(random.choice([10, 10, 50_000])).hex() for _ in range(random.randint(1, 4))
        ]
        journals = ["".join(f"{n}\n" for n in range(number + 1)) for number in range(len(inputs))]
        wanted = [journal + text for journal, text in zip(journals, inputs, strict=True)]
        steps = [
            {
                "command": ["sh", "-c", STEP, self.marker],
                "env": {"NUMBER": str(number), "PAUSE": str(pause)},
                "stdin": {"text": text},
                "expect": {"text": wanted[number]},
            }
            for number, text in enumerate(inputs)
        ]
        request = {"kind": "command", "steps": steps, "outputs": ["journal"], "retries": retries}
        run, events = self._finished(persist(self._once().runs.submit, request).id, 1 + retries)
        if run.outcome.ending == "lost":
            assert not run.steps, run
            return
        assert (run.outcome.ending, run.outcome.exit_code) == ("exited", 0), run
        assert [step.matched for step in run.steps] == [True] * len(steps), run
        start = max(index for index, event in enumerate(events) if event.type == "started")
        assert [data["index"] for data in of_type(events[start:], "step")] == list(range(len(steps))), events
        for number, text in enumerate(wanted):
            assert persist(self.client.runs.stdout, run.id, number).decode() == text, run
        assert (
            persist(lambda: b"".join(self.client.runs.evidence(run.id, "journal"))).decode() == journals[-1]
        )

    def sandbox(self, random):
        """Its worker always comes back, so nothing that a call was answered for may ever be missing."""
        labels = {"work": random.randbytes(8).hex()}
        made = persist(self._once().sandboxes.create, {"limits": LIMITS, "labels": labels})
        box = _KeptSandbox(self.client.sandboxes, made.id, self.marker)
        try:
            for _ in range(random.randint(1, 4)):
                for _ in range(random.randint(1, 3)):
                    random.choice([box.add_entry, box.add_file])(random)
                box.pause_and_resume()
                box.check()
        except Problem as problem:
            # It has no files to go on from if it is lost before it first runs.
            if problem.code != "sandbox_ended" or box.has_answered:
                problem.add_note(str(persist(self.client.runs.list, labels=labels).items))
                raise
            box.interruptions.append(problem)
        assert persist(self.client.sandboxes.remove, box.id).state == "ended"
        runs = [self._finished(run.id, 1)[0] for run in persist(self.client.runs.list, labels=labels).items]
        endings = {run.outcome.ending for run in runs}
        assert endings <= {"exited", "cancelled", "lost"}, runs
        assert "lost" in endings or not box.interruptions, (box.interruptions, runs)
        workers = [attempt.worker for run in runs for attempt in run.attempts]
        self.moves += [one != other for one, other in pairwise(workers)]

    def _finished(self, run_id, max_attempts):
        run = persist(self.client.runs.get, run_id)
        # A sandbox may be paused or removed while it is queued.
        if run.sandbox and run.state == "finished" and not run.attempts:
            assert run.outcome.ending == "cancelled", run
            self.runs.append(run)
            return run, []
        return super()._finished(run_id, max_attempts)


class _KeptSandbox:
    """Remembers what a sandbox was given."""

    def __init__(self, sandboxes, sandbox_id, marker):
        self.id = sandbox_id
        self.has_answered = False
        #: The calls that failed though the daemon answered. Only the loss of an attempt explains one.
        self.interruptions = []
        self._sandboxes, self._marker = sandboxes, marker
        self._files = {}
        #: Each word that was sent for the journal, and whether it is known to be there.
        self._words = {}

    def _call(self, call):
        """None if it was cut off."""
        try:
            result = call()
        except Unreachable:
            time.sleep(RETRY_SECONDS)
            return None
        except Problem as problem:
            if problem.code not in _CUT_OFF:
                raise
            if problem.code != "sandbox_not_ready":
                self.interruptions.append(problem)
            if problem.code == "sandbox_paused":
                self._call(lambda: self._sandboxes.resume(self.id))
            time.sleep(RETRY_SECONDS)
            return None
        return result

    def _repeat(self, call):
        deadline = time.monotonic() + 3 * PATIENCE_SECONDS
        while (result := self._call(call)) is None:
            assert time.monotonic() < deadline, (self.id, self.interruptions[-3:])
        return result

    def add_entry(self, random):
        def once():
            self._words[word := random.randbytes(6).hex()] = False
            env = {"WORD": word, "PAUSE": str(random.choice([0, 0, 0.1, 1]))}
            result = self._sandboxes.exec(self.id, {"command": ["sh", "-c", ENTRY, self._marker], "env": env})
            if result.ending == "lost":
                return self.interruptions.append(result)
            assert result.passed, (self.id, result)
            self._words[word] = self.has_answered = True
            return result

        self._check_journal(self._repeat(once).stdout.text)

    def add_file(self, random):
        name, content = f"file-{len(self._files)}", random.randbytes(random.choice([10, 300_000]))
        self._repeat(lambda: self._sandboxes.write_file(self.id, name, content))
        self._files[name], self.has_answered = content, True

    def pause_and_resume(self):
        self._repeat(lambda: self._sandboxes.pause(self.id).state == "paused" or None)
        self._repeat(lambda: self._sandboxes.resume(self.id))

    def _read(self, name):
        return self._repeat(lambda: b"".join(self._sandboxes.read_file(self.id, name)))

    def check(self):
        for name, content in self._files.items():
            assert self._read(name) == content, (self.id, name)
        if self._words:
            self._check_journal(self._read("journal").decode())

    def _check_journal(self, text):
        """A command that was cut off may be there, and may have come late. None is there twice."""
        found, known = text.split(), [word for word, is_known in self._words.items() if is_known]
        assert len(found) == len(set(found) & self._words.keys()), (self.id, found, self._words)
        assert [word for word in found if word in known] == known, (self.id, found, self._words)

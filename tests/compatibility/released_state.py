"""A state directory as the released daemon leaves it when it is killed with work of every sort in every state."""

import fcntl
import json
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

from pinfold.packages import package_request, read_package
from tests.compatibility.released_client import read_everything
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, said
from tests.support.daemon import eventually
from tests.support.guests import request, running
from tests.support.images import entry, pack, tar
from tests.support.populated_tenant import LABELS

#: Small, because all the leased work must fit at once. Three gates take 6 GB whatever the shapes are.
LIMITS = {"memory_mb": 128}
CONFIG = """
[scheduler]
cpu_overcommit = 100
max_leases = 64
max_leases_per_runner = 64
spare_sandboxes = 0
[shapes]
standard-1 = {vcpu = 2, memory_mb = 128, disk_mb = 4000}
builder = {vcpu = 2, memory_mb = 300, disk_mb = 4000}
[webhooks]
allow = ["127.0.0.1:9"]
"""
STAGES = ("finished", "leased", "queued")
#: Each stage's builds ask for the pool of that name.
POOLS = {
    "default": ["command", "check", "session", "gate"],
    **{stage: ["build"] for stage in STAGES},
}
CHECKER = """
import json, os
os.makedirs("/output/evidence", exist_ok=True)
open("/output/evidence/note.txt", "w").write("seen")
json.dump({"result": "verified"}, open("/output/result.json", "w"))
"""


def config(registry, pools=POOLS, runtime="crun"):
    """A pool that is not in `pools` takes nobody's runs, which therefore stay queued."""
    text = f'{CONFIG}\n[gate]\nregistry = "{registry.url}"\n[sandbox]\nruntime = "{runtime}"\n'
    for name, kinds in POOLS.items():
        text += f"[pools.{name}]\nkinds = {json.dumps(kinds)}\n" + ("" if name in pools else "tenants = []\n")
    return text


class Runtime:
    """crun behind a lock. While that is held no sandbox can start, so a run that is leased stays leased."""

    def __init__(self, daemon):
        self.lock = daemon.write("hold", "")
        self.path = daemon.write(
            "crun", f'#!/bin/sh\nflock -s {self.lock} true\nexec {shutil.which("crun")} "$@"\n'
        )
        self.path.chmod(0o755)

    @contextmanager
    def held(self):
        with self.lock.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


class Submitter:
    """Submits work as one tenant, and never waits for it."""

    def __init__(self, client, registry):
        self.client = client
        self.libraries = {stage: registry.publish(stage, {"index.js": ""}) for stage in STAGES}
        self.release = client.releases.create(release_of(SCRIPTED_AGENT)).id

    def image(self, name):
        """Its `node` is enough for a gate, which probes each image once."""
        image = pack({"/usr/local/bin/node": f"#!/bin/sh\necho v-{name}"}, base="builtin:sh")
        return self.client.images.upload(image.archive(f"localhost/{name}:latest")).image

    def gate(self, image=None, library=None):
        """It has to install its `library` first, unless an earlier gate did."""
        report = {"tests": [{"name": "works", "status": "passed"}]}
        files, command = {"report.json": report}, "cp report.json /out"
        if library:
            manifest = {"name": "entry", "dependencies": {library: "1.0.0"}}
            packages = {"": manifest, f"node_modules/{library}": self.libraries[library]}
            files |= {
                "package.json": manifest,
                "package-lock.json": {"lockfileVersion": 3, "packages": packages},
            }
            command = f"test -f node_modules/{library}/index.js && {command}"
        files[".launchpad/checks/round-1/check.json"] = {"run": command}
        blob = self._upload({name: json.dumps(content) for name, content in files.items()})
        ids = dict.fromkeys(("base", "commit", "tree"), "1" * 40)
        asked = {"project": "tally", "round": 1, "checks_touched": False, "image": image, **ids}
        return self.client.gates.submit(asked | {"entry_tar": blob, "base_tar": blob}).id

    def build(self, stage):
        folder = self._upload({"Dockerfile": "FROM scratch\nCOPY stage /\n", "stage": stage})
        return self.client.builds.submit({"folder": folder, "shape": "builder", "pool": stage}).id

    def contract(self, name):
        package = package_request(read_package(LABELS), self.client.blobs.upload)
        stages = [stage | {"limits": LIMITS} for stage in package["contract"]["stages"]]
        contract = package["contract"] | {"name": name, "stages": stages}
        return self.client.contracts.upload(package | {"contract": contract}).id

    def verification(self, contract):
        answer = (LABELS / "fixtures/all-cats.json").read_text()
        artifact = {"role": "predictions", "filename": "p.json", "text": answer}
        return self.client.verifications.submit({"contract": contract, "artifacts": [artifact]}).id

    def harness_conformance(self, profile):
        self.client.profiles.create({"name": profile, "release": self.release})
        return self.client.profiles.verify({"profile": profile}).id

    def command(self, stage):
        files = [{"filename": "stage", "blob": self.client.blobs.upload(stage.encode()).blob}]
        asked = request('cat stage -; echo " $WORD"', files=files, stdin={"text": " in"}, env={"WORD": "env"})
        return self.client.idempotent(stage).runs.submit(asked | {"limits": LIMITS, "retries": 1}).id

    def check(self):
        return self.client.runs.submit({"kind": "check", "script": CHECKER, "limits": LIMITS}).id

    def session(self, agent, stage):
        workspace = {"blob": self._upload({"stage": stage})}
        return self.client.sessions.create({"agent": agent, "workspace": workspace}).id

    def _upload(self, files):
        return self.client.blobs.upload(
            tar(*(entry(name, text.encode()) for name, text in files.items()))
        ).blob


def _steps(client, job):
    return {run.step: run.state for run in client.runs.list(job=job).items}


def _finished_work(submit):
    client = submit.client
    work = SimpleNamespace(
        gate=submit.gate(library="finished"),
        build=submit.build("finished"),
        contract=submit.contract("finished"),
        harness=submit.harness_conformance("finished"),
        command=submit.command("finished"),
        check=submit.check(),
        image=submit.image("finished"),
    )
    client.contracts.get(work.contract, wait=120)
    work.participant = client.contracts.add_participant(work.contract, {"name": "entrant"}).token
    work.verification = submit.verification(work.contract)
    assert client.profiles.conformance(work.harness, wait=120).state == "passed"
    work.agent = published(client, "finished")
    talk = Talk(client, session=client.sessions.get(submit.session(work.agent, "finished")))
    talk.turn("open('stage', 'a').write(' and changed')")
    talk.close()
    talk.log()
    assert client.verifications.get(work.verification, wait=120).score == 0.5
    assert client.gates.get(work.gate, wait=120).outcome.result == "pass"
    assert client.builds.get(work.build, wait=120).state == "succeeded"
    assert client.runs.get(work.command, wait=120).outcome.exit_code == 0
    assert client.runs.get(work.check, wait=120).verdict.result == "verified"
    return work


def _unfinished_work(submit, stage, finished, baking):
    """Between them, their next runs are of every driver. `baking` is a build that has fetched already."""
    return SimpleNamespace(
        command=submit.command(stage),
        check=submit.check(),
        session=submit.session(finished.agent, stage),
        harness=submit.harness_conformance(stage),
        gates=[
            submit.gate(image=submit.image(stage)),
            submit.gate(library=stage),
            submit.gate(library="finished"),
        ],
        builds=[submit.build(stage), baking],
        contract=submit.contract(stage),
        verification=submit.verification(finished.contract),
    )


def _all_are(client, work, state):
    jobs = [work.harness, *work.gates, *work.builds, work.verification]
    jobs.append(client.contracts.get(work.contract).implementations[0].conformance[0].id)
    runs = [client.runs.get(run) for run in (work.command, work.check, work.session)]
    return all(run.state == state for run in runs) and all(
        state in _steps(client, job).values() for job in jobs
    )


@contextmanager
def written_by(daemon, registry):
    """Start the daemon, give it the work, and kill it. Sandboxes that were starting stay so until the exit."""
    runtime = Runtime(daemon)

    def open_only(*pools):
        assert daemon.reload(config(registry, pools, runtime.path))

    daemon.write("pinfold.toml", config(registry, runtime=runtime.path))
    client = daemon.start().tenant()
    submit = Submitter(client, registry)
    state = SimpleNamespace(client=client, submit=submit, finished=_finished_work(submit))
    state.webhook = client.webhooks.create({"url": "http://127.0.0.1:9/"}).id
    state.replies = read_everything(daemon, client)

    state.printing = running(client, limits=LIMITS).id
    state.talk = Talk(client, state.finished.agent)
    state.talk.start("say('thinking'); stop = None")
    eventually(lambda: said(state.talk.until("acp.received")))

    with runtime.held():
        baking = {stage: submit.build(stage) for stage in ("leased", "queued")}
        eventually(lambda: all(_steps(client, job) == {"fetch": "running"} for job in baking.values()))
        open_only()
    eventually(lambda: all("build" in _steps(client, job) for job in baking.values()))

    with runtime.held():
        open_only("default", "leased")
        state.leased = _unfinished_work(submit, "leased", state.finished, baking["leased"])
        eventually(lambda: _all_are(client, state.leased, "running"))
        open_only()
        state.queued = _unfinished_work(submit, "queued", state.finished, baking["queued"])
        eventually(lambda: _all_are(client, state.queued, "queued"))
        daemon.kill()
        state.runtime = runtime
        yield state

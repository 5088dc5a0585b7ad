"""A tenant that owns one of everything, for tests that walk the whole API or the whole console."""

import json
from pathlib import Path
from types import SimpleNamespace

from pinfold.packages import package_request, read_package
from tests.support.agents import SCRIPTED_AGENT, Talk, published, release_of, verified_profile
from tests.support.images import entry, pack, tar

LABELS = Path(__file__).parents[2] / "examples/checkers/labels"
#: What every guest here says. It would run, or drive a terminal, anywhere that it is not kept as text.
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>\x1b[2J"
CONFIG = """
[scheduler]
cpu_overcommit = 4
[pools.builders]
kinds = ["build"]
[webhooks]
allow = ["127.0.0.1:9"]
"""
CHECKER = f"""
import json, os
print({HOSTILE!r})
os.makedirs("/output/evidence", exist_ok=True)
open("/output/evidence/page.html", "w").write({HOSTILE!r})
json.dump({{"result": "refuted", "reason": {HOSTILE!r}, "findings": [{HOSTILE!r}]}}, open("/output/result.json", "w"))
"""


def gate_request(client, script="cp report.json /out"):
    report = json.dumps({"tests": [{"name": HOSTILE, "status": "passed"}]})
    check = json.dumps({"run": script})
    trees = tar(
        entry(".launchpad/checks/round-1/check.json", check.encode()), entry("report.json", report.encode())
    )
    blob = client.blobs.upload(trees).blob
    ids = dict.fromkeys(("base", "commit", "tree"), "1" * 40)
    return {
        "project": "tally",
        "round": 1,
        **ids,
        "checks_touched": False,
        "entry_tar": blob,
        "base_tar": blob,
    }


def furnish(client):
    """The daemon needs `CONFIG`. Gives the names and ids of what was made."""
    own = SimpleNamespace(
        tenant=client.tokens.identity().tenant.name, token=client.tokens.identity().token.id
    )
    own.blob = client.blobs.upload(b"private").blob
    own.sandbox = client.sandboxes.create({"limits": {"memory_mb": 64}}, wait=60).id
    client.sandboxes.write_file(own.sandbox, "a", b"private")
    own.secret = client.secrets.set("private-token", "private").name
    own.registry = "127.0.0.1:19"  # The daemon may not dial it, so no login is kept.
    own.image = client.images.upload(pack({"/private": "yes"}, base="builtin:sh").archive()).image
    own.folder = client.blobs.upload(tar(entry("Dockerfile", b"FROM scratch\nCOPY Dockerfile /\n"))).blob
    own.build = client.builds.submit({"folder": own.folder, "shape": "basic"}).id
    own.gate_request = gate_request(client)
    own.gate = client.gates.submit(own.gate_request).id
    own.run = client.runs.submit({"kind": "check", "script": CHECKER}, wait=120).id

    own.package = package_request(read_package(LABELS), client.blobs.upload)
    contract = client.contracts.upload(own.package, wait=120)
    own.contract, own.implementation = contract.id, contract.implementations[0].id
    own.conformance = contract.implementations[0].conformance[0].id
    own.participant = client.contracts.add_participant(own.contract, {"name": "entrant"}).name
    answer = {
        "role": "predictions",
        "filename": "p.json",
        "text": (LABELS / "fixtures/all-cats.json").read_text(),
    }
    verification = client.verifications.submit({"contract": own.contract, "artifacts": [answer]}, wait=120)
    own.verification, own.sealed_run = verification.id, verification.stages[1].run_id

    profile = client.profiles.get(verified_profile(client, release_of(SCRIPTED_AGENT)))
    own.profile, own.release, own.harness_conformance = profile.name, profile.release, profile.conformance
    own.agent = published(client, own.profile, permissions="ask")
    own.session = Talk(client, own.agent).id
    client.sessions.inside.write_file(own.session, "a", b"private")

    assert client.builds.get(own.build, wait=120).state == "succeeded"
    assert client.gates.get(own.gate, wait=120).outcome.result == "pass"
    # Last, so that it has nothing to deliver.
    own.webhook = client.webhooks.create({"url": "http://127.0.0.1:9/", "topics": ["job.finished"]}).id
    return own

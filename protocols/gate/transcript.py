"""The transcript: the file that the platform compares, byte for byte, with its own run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from pinfold.protocols.gate import javascript
from pinfold.protocols.gate.reports import Reported, Status
from pinfold.protocols.gate.rounds import MAX_TIMEOUT_SECONDS

PROTOCOL = "launchpad-gate/1"
LAUNCHPAD_IMAGE = (
    "mcr.microsoft.com/playwright@sha256:eff16c30e6f3f4af0a03fa4b706120d5e9b0891c344a27d64559aff5900a4a27"
)

# The runner, as every transcript states it.
CPUS = 2
MEMORY_GB = 2
PIDS = 512
ENTRY_USER = 1000

Result = Literal["pass", "fail"]


@dataclass(frozen=True, slots=True)
class Checked:
    """What came of one round's check."""

    round: int
    name: str
    status: Status
    tests: Sequence[Reported] = ()


@dataclass(frozen=True, slots=True)
class Transcript:
    project: str
    round: int
    base: str
    commit: str
    tree: str
    harness_digest: str
    harness_touched: bool
    image: str
    checks: Sequence[Checked]

    @property
    def result(self) -> Result:
        all_passed = {check.status for check in self.checks} == {Status.PASSED}
        return "pass" if all_passed and not self.harness_touched else "fail"

    def encode(self) -> bytes:
        document = {
            "protocol": PROTOCOL,
            "project": self.project,
            "round": self.round,
            "base": self.base,
            "commit": self.commit,
            "bundleHash": self.tree,
            "harnessDigest": self.harness_digest,
            "harnessTouched": self.harness_touched,
            "runner": {
                "cpus": CPUS,
                "image": self.image,
                "memory": f"{MEMORY_GB}g",
                "network": "none",
                "pids": PIDS,
                "readOnly": True,
                "timeoutSeconds": MAX_TIMEOUT_SECONDS,
                "user": f"{ENTRY_USER}:{ENTRY_USER}",
            },
            "checks": [
                {
                    "round": check.round,
                    "name": check.name,
                    "status": check.status,
                    "tests": [{"name": test.name, "status": test.status} for test in check.tests],
                }
                for check in self.checks
            ],
            "result": self.result,
        }
        return javascript.stringify(document, sort_keys=True)

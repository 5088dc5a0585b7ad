"""A finished check's receipt."""

from pinfold.daemon.areas.checks.driver import CheckDriver
from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.http.call import Call
from pinfold.protocols.api.host import Signed
from pinfold.protocols.placement import LOCAL
from pinfold.protocols.problems import Problem
from pinfold.protocols.signatures import Signer
from pinfold.protocols.tfp import receipts
from pinfold.store import runs


async def signed_receipt(call: Call, signer: Signer, run_id: str) -> Signed:
    run = await call.read(lambda db: runs.get(db, call.tenant, run_id))
    if run.driver != CheckDriver.name or run.report is None or run.report.verdict is None:
        raise Problem(409, "no_verdict", "Only a check that has finished with a verdict has a receipt.")
    spec = CheckDriver.read_spec(run)
    payload = receipts.of_check(show(run), spec.check, spec.limits, spec.salt)
    # The daemon vouches only for its own host. For another host, it can only name the worker that it relied on.
    if run.attempts and (worker := run.attempts[-1].worker) != LOCAL:
        payload["worker"] = worker
    return signer.sign(receipts.TYPE, payload)

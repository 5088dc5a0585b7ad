"""Checks, and their receipts."""

from pinfold.daemon.areas.checks.driver import CheckDriver, CheckSpec
from pinfold.daemon.areas.runs.views import show
from pinfold.daemon.features import Feature
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.api.host import Signed
from pinfold.protocols.problems import Problem
from pinfold.protocols.tfp import receipts
from pinfold.store import runs

routes = Routes("Runs")


@routes.get("/v1/runs/<run_id>/receipt")
async def get_receipt(call: Call, run_id: str) -> Signed:
    """Get a check's verdict, signed together with its program, inputs and limits."""
    run = await call.read(lambda db: runs.get(db, call.tenant, run_id))
    if run.driver != CheckDriver.name or run.report is None or run.report.verdict is None:
        raise Problem(409, "no_verdict", "Only a check that has finished with a verdict has a receipt.")
    spec = CheckSpec.model_validate_json(run.spec)
    return call.core.signer.sign(
        receipts.TYPE, receipts.of_check(show(run), spec.check, spec.limits, spec.salt)
    )


class Checks(Feature):
    routes = (routes,)
    drivers = (CheckDriver,)

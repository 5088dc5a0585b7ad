"""Routes for checks."""

from pinfold.daemon.areas.checks.receipts import signed_receipt
from pinfold.daemon.http.call import Call
from pinfold.daemon.http.routes import Routes
from pinfold.protocols.api.host import Signed
from pinfold.protocols.signatures import Signer


def routes(signer: Signer) -> Routes:
    api = Routes("Runs")

    @api.get("/v1/runs/<run_id>/receipt")
    async def get_receipt(call: Call, run_id: str) -> Signed:
        """Get a check's verdict, signed together with its program, inputs and limits."""
        return await signed_receipt(call, signer, run_id)

    return api

"""Routes for contracts and verifications."""

from typing import IO

from pinfold.asks import Ask, Body, Chunks, path
from pinfold.protocols.api.contracts import (
    Brief,
    Conformance,
    ContractSummary,
    ContractView,
    Implementation,
    NewParticipant,
    Participant,
    Score,
    Standing,
    Verification,
)
from pinfold.protocols.api.files import StoredBlob
from pinfold.protocols.api.host import Signed
from pinfold.protocols.api.pages import Event, Page
from pinfold.resource import Resource, W, download, endpoint, stream


class Contracts(Resource[W]):
    """A `contract` is a name or an id. `pinfold.packages.package_request` makes a package's body."""

    @endpoint
    def upload(self, package: Body, *, wait: float | None = None) -> Ask[ContractView]:
        """Register a package, and wait up to `wait` seconds for its conformance."""
        return Ask("POST", path("contracts"), ContractView, package, {"wait": wait})

    @endpoint
    def test(self, package: Body, *, wait: float | None = None) -> Ask[Conformance]:
        """Run the fixtures, and register no contract."""
        return Ask("POST", path("conformances"), Conformance, package, {"wait": wait})

    @endpoint
    def get(self, contract: str, *, wait: float | None = None) -> Ask[ContractView]:
        return Ask("GET", path("contracts", contract), ContractView, query={"wait": wait})

    @endpoint
    def brief(self, contract: str) -> Ask[Brief]:
        return Ask("GET", path("contracts", contract, "brief"), Brief)

    @endpoint
    def list(self, *, cursor: str | None = None, limit: int | None = None) -> Ask[Page[ContractSummary]]:
        return Ask("GET", path("contracts"), Page[ContractSummary], query={"cursor": cursor, "limit": limit})

    @endpoint
    def delete(self, contract: str) -> Ask[ContractSummary]:
        return Ask("DELETE", path("contracts", contract), ContractSummary)

    @endpoint
    def release_labels(self, contract: str) -> Ask[ContractSummary]:
        return Ask("POST", path("contracts", contract, "release-labels"), ContractSummary)

    @endpoint
    def upload_artifact(self, contract: str, content: bytes | IO[bytes]) -> Ask[StoredBlob]:
        return Ask("POST", path("contracts", contract, "blobs"), StoredBlob, upload=content)

    @endpoint
    def add_participant(self, contract: str, request: Body) -> Ask[NewParticipant]:
        return Ask("POST", path("contracts", contract, "participants"), NewParticipant, request)

    @endpoint
    def participants(
        self, contract: str, *, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[Participant]]:
        query = {"cursor": cursor, "limit": limit}
        return Ask("GET", path("contracts", contract, "participants"), Page[Participant], query=query)

    @endpoint
    def ranking(
        self, contract: str, *, order: str | None = None, cursor: str | None = None, limit: int | None = None
    ) -> Ask[Page[Standing]]:
        """List each participant's best submission.

        `order` says which score is best: `highest` (default) or `lowest`.
        """
        query = {"order": order, "cursor": cursor, "limit": limit}
        return Ask("GET", path("contracts", contract, "ranking"), Page[Standing], query=query)

    @endpoint
    def revoke_participant(self, contract: str, name: str) -> Ask[Participant]:
        return Ask("POST", path("contracts", contract, "participants", name, "revoke"), Participant)

    @endpoint
    def implementations(
        self,
        *,
        contract: str | None = None,
        image: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Implementation]]:
        query = {"contract": contract, "image": image, "cursor": cursor, "limit": limit}
        return Ask("GET", path("implementations"), Page[Implementation], query=query)

    @endpoint
    def implementation(self, implementation_id: str, *, wait: float | None = None) -> Ask[Implementation]:
        return Ask("GET", path("implementations", implementation_id), Implementation, query={"wait": wait})

    @endpoint
    def yank(self, implementation_id: str) -> Ask[Implementation]:
        return Ask("POST", path("implementations", implementation_id, "yank"), Implementation)

    @endpoint
    def rerun(self, implementation_id: str, *, wait: float | None = None) -> Ask[Conformance]:
        return Ask(
            "POST", path("implementations", implementation_id, "rerun"), Conformance, query={"wait": wait}
        )

    @endpoint
    def conformance(self, conformance_id: str, *, wait: float | None = None) -> Ask[Conformance]:
        return Ask("GET", path("conformances", conformance_id), Conformance, query={"wait": wait})


class Verifications(Resource[W]):
    @endpoint
    def submit(self, request: Body, *, wait: float | None = None) -> Ask[Verification]:
        """Submit a `SubmissionRequest`, and wait up to `wait` seconds for it to finish."""
        return Ask("POST", path("verifications"), Verification, request, {"wait": wait})

    @endpoint
    def get(self, verification_id: str, *, wait: float | None = None) -> Ask[Verification]:
        return Ask("GET", path("verifications", verification_id), Verification, query={"wait": wait})

    @endpoint
    def list(
        self,
        *,
        contract: str | None = None,
        state: str | None = None,
        cursor: str | None = None,
        limit: int | None = None,
    ) -> Ask[Page[Score]]:
        query = {"contract": contract, "state": state, "cursor": cursor, "limit": limit}
        return Ask("GET", path("verifications"), Page[Score], query=query)

    @endpoint
    def cancel(self, verification_id: str) -> Ask[Verification]:
        return Ask("POST", path("verifications", verification_id, "cancel"), Verification)

    @endpoint
    def post_result(self, verification_id: str, stage: str, result: Body) -> Ask[Verification]:
        return Ask(
            "POST", path("verifications", verification_id, "stages", stage, "result"), Verification, result
        )

    @endpoint
    def log(self, verification_id: str, stage: str) -> Ask[bytes]:
        return Ask("GET", path("verifications", verification_id, "stages", stage, "log"), bytes)

    @download
    def evidence(self, verification_id: str, stage: str, evidence_path: str) -> Chunks:
        steps = ("verifications", verification_id, "stages", stage, "evidence", *evidence_path.split("/"))
        return Chunks("GET", path(*steps), bytes)

    @endpoint
    def receipt(self, verification_id: str, stage: str) -> Ask[Signed]:
        return Ask("GET", path("verifications", verification_id, "stages", stage, "receipt"), Signed)

    @endpoint
    def run_receipt(self, run_id: str) -> Ask[Signed]:
        """Get the signed receipt of any check, by its run's id."""
        return Ask("GET", path("runs", run_id, "receipt"), Signed)

    @stream
    def events(self, verification_id: str, *, after: int = 0) -> Ask[Event]:
        return Ask("GET", path("verifications", verification_id, "events"), Event, query={"after": after})

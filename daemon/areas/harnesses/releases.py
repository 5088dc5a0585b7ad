"""What is checked before a release or a configuration is accepted, and the minting of a release."""

from typing import Any

from pinfold.daemon.services.images.catalog import Images
from pinfold.daemon.services.schemas import SchemaValidator
from pinfold.protocols.acp.pins import first, later
from pinfold.protocols.api.harnesses import Contract, NewRelease, Provenance, Release, ReleaseContract
from pinfold.protocols.ids import new_id
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.problems import invalid
from pinfold.protocols.schemas import Unusable
from pinfold.store import harnesses, holds
from pinfold.store.db import Db

PLATFORM = f"linux/{ARCHITECTURE}"


async def check_terms(schemas: SchemaValidator, tenant: str, terms: ReleaseContract) -> None:
    if terms.platform is not None and terms.platform.split("/")[:2] != PLATFORM.split("/"):
        raise invalid(
            "platform", f"this host runs only {PLATFORM}; build the image for that", "wrong_platform"
        )
    if terms.configuration_schema is not None:
        for fault in await schemas.faults(tenant, terms.configuration_schema):
            raise invalid("configuration_schema", fault)


def _contract(terms: ReleaseContract, image: str, runtime_digest: str) -> Contract:
    wires = sorted(set(terms.model_wires))
    settled: dict[str, Any] = {
        "image": image,
        "platform": PLATFORM,
        "model_wires": first(wires),
        "later_model_wires": later(wires),
    }
    return Contract(**dict(terms) | settled, runtime_digest=runtime_digest)


async def admit(images: Images, schemas: SchemaValidator, tenant: str, new: NewRelease) -> Contract:
    await check_terms(schemas, tenant, new)
    return _contract(new, new.image, await images.admit(tenant, new.image))


def mint(
    db: Db,
    tenant: str,
    terms: ReleaseContract,
    image: str,
    runtime_digest: str,
    provenance: Provenance | None = None,
) -> Release:
    """Create a release and return it, or return an earlier one that has the same digest and terms."""
    fields = dict(_contract(terms, image, runtime_digest))
    new = Release(**fields, id=new_id("hrel"), provenance=provenance, created_at=db.now)
    release = harnesses.add_release(db, tenant, new)
    holds.hold(db, tenant, release.id, runtime_digest)
    return release


async def check_configuration(
    schemas: SchemaValidator, tenant: str, contract: Contract, configuration: dict[str, Any]
) -> None:
    if contract.configuration_schema is None:
        return
    try:
        violations = await schemas.violations(tenant, contract.configuration_schema, configuration)
    except Unusable as fault:
        raise invalid("configuration", f"the release's schema {fault}") from None
    if violations:
        message = f"does not fit the release's schema: {'; '.join(violations)}"
        raise invalid("configuration", message, "invalid_configuration")

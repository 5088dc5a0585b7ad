"""`[egress]`: what sandboxes may reach through the proxy."""

from pydantic import Field

from pinfold.protocols.addresses import Endpoint
from pinfold.protocols.model import Model, Name


class EgressSettings(Model):
    build: tuple[Endpoint, ...] = ()
    session: tuple[Endpoint, ...] = ()
    #: A tenant's own list, in place of `session`.
    tenants: dict[Name, tuple[Endpoint, ...]] = Field(default_factory=dict)
    sandbox: tuple[Endpoint, ...] = ()
    #: A tenant's own list, in place of `sandbox`.
    sandbox_tenants: dict[Name, tuple[Endpoint, ...]] = Field(default_factory=dict)

    def sandbox_for(self, tenant: str) -> tuple[str, ...]:
        return self.sandbox_tenants.get(tenant, self.sandbox)

    def session_for(self, tenant: str) -> tuple[str, ...]:
        return self.tenants.get(tenant, self.session)

"""`[models.*]`, `[tools.*]` and `[budgets]`: what agents may reach, and how much they may spend."""

from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from pinfold.protocols.acp.pins import AnyDialect
from pinfold.protocols.gateway.budgets import Period
from pinfold.protocols.gateway.choices import Choice
from pinfold.protocols.gateway.dialects import Terms
from pinfold.protocols.gateway.usage import Weights
from pinfold.protocols.model import Model, Name, Number


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be an http:// or https:// URL")
    if "@" in parts.netloc:
        raise ValueError("must not hold a credential; put that in the file that api_key_file names")
    return url


def _check_base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.query or parts.fragment or not parts.path.strip("/"):
        raise ValueError("must end with the API's own path, which is usually /v1")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]
TokenCount = Annotated[int, Field(ge=0)]
Weight = Annotated[Number, Field(ge=0, le=100)]


class Upstream(Model):
    #: Read at each use, so a key can be replaced without a restart.
    api_key_file: Path | None = None
    tenants: tuple[Name, ...] = ("default",)
    #: How long to wait for the next byte. A model may think for minutes before its first.
    timeout_seconds: Number = Field(default=600, gt=0)


class ModelRoute(Upstream):
    dialects: tuple[AnyDialect, ...] = Field(min_length=1)
    base_url: Annotated[Url, AfterValidator(_check_base_url)]
    model: str = Field(min_length=1)
    #: What is reserved for the output of a call that names no limit of its own.
    max_output_tokens: int = Field(default=32768, gt=0)
    #: A call that names a larger output limit is sent with this one.
    output_token_cap: int | None = Field(default=None, gt=0)
    #: For a provider that refuses the field. Its streams may then report no usage.
    omit_stream_options: bool = False

    allow_other_models: bool = False
    allow_higher_prices: bool = False
    allow_remote_servers: bool = False
    allow_provider_tools: bool = True

    #: How much of a budget each of these uses, where an ordinary token uses 1.
    cached_input_weight: Weight = 1
    cache_write_weight: Weight = 1
    web_search_weight: int = Field(default=2000, ge=0, le=1_000_000)

    @property
    def terms(self) -> Terms:
        allowed = frozenset(choice for choice in Choice if getattr(self, choice))
        return Terms(allowed, self.output_token_cap, self.omit_stream_options)

    @property
    def weights(self) -> Weights:
        return Weights(self.cached_input_weight, self.cache_write_weight, self.web_search_weight)


class ToolServer(Upstream):
    url: Url


class Budgets(Model):
    #: The ceiling for any one session. An agent may ask for less.
    session_tokens: TokenCount | None = None
    #: The budget of each tenant in each period, unless `tenants` names it.
    tenant_tokens: TokenCount | None = None
    tenants: dict[Name, TokenCount] = Field(default_factory=dict)
    period: Period = "month"

    def of_tenant(self, tenant: str) -> int | None:
        return self.tenants.get(tenant, self.tenant_tokens)

    def of_session(self, asked: int | None) -> int | None:
        return min((limit for limit in (asked, self.session_tokens) if limit is not None), default=None)

"""The credentials that the operator bound to a tenant's repositories."""

import base64
import json
import logging
import time
from dataclasses import dataclass, field

import httpx
import trio
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from pinfold.daemon.areas.builds import ca_bundle
from pinfold.daemon.config.builds import Binding, BuildSettings, GitHubApp
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.addresses import AnyEndpoint
from pinfold.protocols.builds.git import endpoint, identity
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import decode_text

#: GitHub takes an app's assertion for ten minutes at most, and advises dating it a minute back.
ASSERTION_SECONDS = 300
CLOCK_DRIFT_SECONDS = 60
GITHUB_TIMEOUT_SECONDS = 20
GITHUB_HOSTS = ("github.com", "www.github.com")

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, repr=False)
class Credential:
    repository: str
    username: str
    token: str

    @property
    def encoded(self) -> str:
        return base64.b64encode(f"{self.username}:{self.token}".encode()).decode()


@dataclass(slots=True)
class Access:
    """What a fetch is given. git finds a credential only under the spelling that it is bound to."""

    url: str | None
    credentials: list[Credential] = field(default_factory=list)
    #: The bound spelling of each repository on GitHub, by its lower case without `.git`.
    spellings: dict[str, str] = field(default_factory=dict)
    #: Other repositories, whose credentials failed. That matters only if one of them is a submodule.
    unusable: list[str] = field(default_factory=list)


def _folds_case(binding: Binding) -> bool:
    """GitHub ignores the case of a path. Elsewhere two spellings may be two people's repositories."""
    return binding.github_app is not None or endpoint(binding.repository)[0] in GITHUB_HOSTS


def bound(settings: BuildSettings, tenant: str, url: str, *, whole_host: bool = False) -> list[Binding]:
    """The tenant's bindings for this repository or, for submodules, for any on the same host."""
    depth = 3 if whole_host else 4

    def covers(binding: Binding) -> bool:
        spell = str.lower if _folds_case(binding) else str
        return identity(spell(binding.repository))[:depth] == identity(spell(url))[:depth]

    return [binding for binding in settings.credentials if binding.tenant == tenant and covers(binding)]


async def obtain(outbound: Outbound, binding: Binding, settings: BuildSettings) -> Credential:
    try:
        if binding.github_app:
            token = await _installation_token(outbound, binding.github_app, binding.repository, settings)
        else:
            assert binding.token_file is not None
            token = decode_text(await trio.Path(binding.token_file).read_bytes()).strip()
        if not token:
            raise ValueError("the token is empty")
    except (OSError, ValueError, TypeError, KeyError, httpx.HTTPError) as error:
        log.warning("The credential for %s cannot be used: %s", binding.repository, error)
        raise Problem(
            502,
            "credential_unavailable",
            f"The credential for {binding.repository} cannot be used. The daemon's log tells the operator why.",
        ) from None
    return Credential(binding.repository, binding.username, token)


async def access(
    outbound: Outbound, settings: BuildSettings, tenant: str, url: str, *, submodules: bool
) -> Access:
    own = bound(settings, tenant, url)
    # A stranger's repository could name the tenant's private ones as submodules, and so read them.
    bindings = bound(settings, tenant, url, whole_host=True) if own and submodules else own
    given = Access(own[0].repository if own and _folds_case(own[0]) else url)
    for binding in bindings:
        try:
            given.credentials.append(await obtain(outbound, binding, settings))
        except Problem:
            if binding in own:
                raise
            given.unusable.append(binding.repository)
        if _folds_case(binding):
            given.spellings[binding.repository.lower().removesuffix(".git")] = binding.repository
    return given


def _segment(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _assertion(app: GitHubApp) -> str:
    pem = decode_text(app.private_key_file.read_bytes())
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    if not isinstance(key, rsa.RSAPrivateKey):
        raise ValueError("a GitHub App's key is an RSA key")
    now = int(time.time())
    claims = {"iat": now - CLOCK_DRIFT_SECONDS, "exp": now + ASSERTION_SECONDS, "iss": str(app.app_id)}
    signed = b".".join(
        _segment(json.dumps(part).encode()) for part in ({"alg": "RS256", "typ": "JWT"}, claims)
    )
    return (signed + b"." + _segment(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode()


async def _installation_token(
    outbound: Outbound, app: GitHubApp, repository: str, settings: BuildSettings
) -> str:
    """Get a GitHub token that can only read this one repository, and lasts an hour."""
    assertion = await in_thread(_assertion, app)
    transport = await ca_bundle.transport(outbound, settings, AnyEndpoint())
    async with httpx.AsyncClient(
        transport=transport, trust_env=False, timeout=GITHUB_TIMEOUT_SECONDS
    ) as client:
        reply = await client.post(
            f"{app.api_url}/app/installations/{app.installation_id}/access_tokens",
            headers={"Authorization": f"Bearer {assertion}", "Accept": "application/vnd.github+json"},
            json={
                "repositories": [repository.rpartition("/")[2].removesuffix(".git")],
                "permissions": {"contents": "read"},
            },
        )
    return str(reply.raise_for_status().json()["token"])

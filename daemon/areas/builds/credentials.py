"""The credentials that the operator bound to a tenant's repositories."""

import base64
import json
import logging
import time
from dataclasses import dataclass

import httpx
import trio
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from pinfold.daemon.areas.builds import ca_bundle
from pinfold.daemon.config.builds import Binding, BuildSettings, GitHubApp
from pinfold.daemon.services.outbound import Outbound
from pinfold.protocols.addresses import AnyEndpoint
from pinfold.protocols.builds.git import identity
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import decode_text

#: GitHub takes an app's assertion for ten minutes at most, and advises dating it a minute back.
ASSERTION_SECONDS = 300
CLOCK_DRIFT_SECONDS = 60
GITHUB_TIMEOUT_SECONDS = 20

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, repr=False)
class Credential:
    repository: str
    username: str
    token: str

    @property
    def encoded(self) -> str:
        return base64.b64encode(f"{self.username}:{self.token}".encode()).decode()


def bound(settings: BuildSettings, tenant: str, url: str, *, whole_host: bool = False) -> list[Binding]:
    """The tenant's bindings for this repository or, for submodules, for any on the same host."""
    depth = 3 if whole_host else 4
    return [
        binding
        for binding in settings.credentials
        if binding.tenant == tenant and identity(binding.repository)[:depth] == identity(url)[:depth]
    ]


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


def _segment(data: bytes) -> bytes:
    return base64.urlsafe_b64encode(data).rstrip(b"=")


def _assertion(app: GitHubApp) -> str:
    key = serialization.load_pem_private_key(app.private_key_file.read_bytes(), password=None)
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
    """A token that can only read this one repository, and lasts an hour."""
    assertion = await trio.to_thread.run_sync(_assertion, app)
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

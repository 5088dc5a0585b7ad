"""One repository of a registry, spoken to through the OCI distribution API.

A tenant chose the registry, and the registry chooses its token realm and its redirects. So every hop goes
through the checked transport, is TLS unless the operator listed it, and carries a credential only to
the origin that it is meant for.
"""

import base64
import contextlib
import logging
import re
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import httpx
import trio

from pinfold.daemon.services.images.blob_store import PendingBlob
from pinfold.isolation.files.tar_stream import CHUNK_BYTES
from pinfold.isolation.net.dialer import PrivateAddress
from pinfold.isolation.net.trust import tls_failure_reason
from pinfold.isolation.sharing.turns import in_thread
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.endings import duration
from pinfold.protocols.oci import manifests
from pinfold.protocols.oci.challenges import parse_challenge, parse_retry_after
from pinfold.protocols.oci.images import ARCHITECTURE
from pinfold.protocols.oci.manifests import Descriptor, Manifest
from pinfold.protocols.oci.references import DOCKER_HUB, Reference
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, parse_json

T = TypeVar("T")
log = logging.getLogger(__name__)

#: The pauses before the second, third and last try.
BACKOFF_SECONDS = (0.2, 0.6, 1.8)
MAX_TRIES = len(BACKOFF_SECONDS) + 1
#: A registry that asks for a longer pause is not tried again: the caller gets its Retry-After instead.
MAX_PAUSE_SECONDS = 5
MAX_REDIRECTS = 5
MAX_TOKEN_BYTES = 64 * 1024
UNAVAILABLE = "registry_unavailable"
NOT_PUBLIC = "image_not_public"
NOT_FOUND = "image_not_found"

_DENIED = (401, 403)
_HUB_HOST = "registry-1.docker.io"
_ACCEPT = {"accept": ", ".join(manifests.MANIFEST_TYPES)}
_TOKEN = re.compile(r"[!-~]+")

#: The running task's deadline. Several layers of one repository move at once, each against its own.
_deadline: ContextVar[trio.CancelScope] = ContextVar("deadline")

Body = bytes | Callable[[], AsyncIterable[bytes]] | None
Login = tuple[str, str]


class _Busy(Exception):
    """A temporary fault, which is worth another try."""

    def __init__(self, cause: str, retry_after: float | None = None) -> None:
        super().__init__(cause)
        self.retry_after = retry_after


def _origin(url: httpx.URL) -> tuple[str, str, int]:
    return url.scheme, url.host, url.port or (80 if url.scheme == "http" else 443)


def _basic(login: Login) -> str:
    return "Basic " + base64.b64encode(":".join(login).encode()).decode()


class Repository:
    def __init__(
        self,
        transport: httpx.AsyncBaseTransport,
        reference: Reference,
        plain_http: AllowList,
        stall_seconds: float,
        *,
        login: Login | None = None,
        actions: str = "pull",
    ) -> None:
        self._transport = transport
        self._reference = reference
        self._plain_http = plain_http
        self._stall_seconds = stall_seconds
        self._login = login
        #: The login is the operator's, and the image is public, so the pull can do without it.
        self._login_is_optional = False
        self._actions = actions
        self._authorization: str | None = None
        host = _HUB_HOST if reference.registry == DOCKER_HUB else reference.registry
        with self._faults():
            plain = httpx.URL(f"http://{host}/v2/{reference.repository}/")
        listed = plain_http.names(*_origin(plain)[1:])
        self._base = plain if listed else httpx.URL(f"https://{host}/v2/{reference.repository}/")

    def _problem(self, code: str, what: str) -> Problem:
        return Problem(422, code, f"The registry {self._reference.registry} {what}.")

    @contextlib.contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except PrivateAddress as error:
            raise self._problem(
                "registry_not_allowed",
                f"is out of reach: {error}. The operator can list it in images.plain_http or images.private",
            ) from None
        except (httpx.InvalidURL, UnicodeError):
            raise self._problem("registry_error", "has or named a malformed address") from None
        except (httpx.TransportError, trio.TooSlowError) as error:
            if why := tls_failure_reason(error):
                raise self._problem(
                    "registry_not_allowed",
                    f"led to a certificate that the daemon does not trust ({why}). "
                    "The operator can name its authority in network.ca_file or SSL_CERT_FILE",
                ) from None
            # Only a failure to connect is quoted: other errors may repeat what the peer sent.
            if isinstance(error, httpx.ConnectError):
                raise _Busy(f"no connection: {str(error)[:200] or 'the TLS handshake failed'}") from None
            slow = isinstance(error, trio.TooSlowError)
            raise _Busy(f"it stalled for {duration(self._stall_seconds)}" if slow else "it hung up") from None

    async def _retrying(self, attempt: Callable[[], Awaitable[T]], done: Callable[[], int] = lambda: 0) -> T:
        """Retry an attempt. The count resets whenever `done` grows by a chunk, so a long download may be cut often."""
        failures, mark = 0, done()
        while True:
            try:
                with self._faults(), trio.fail_after(self._stall_seconds) as deadline:
                    _deadline.set(deadline)
                    return await attempt()
            except _Busy as busy:
                failures += 1
                if done() >= mark + CHUNK_BYTES:
                    failures, mark = 1, done()
                if failures >= MAX_TRIES or (busy.retry_after or 0) > MAX_PAUSE_SECONDS:
                    detail = (
                        f"The registry {self._reference.registry} is unavailable ({busy}). "
                        "This says nothing about the image; try again later."
                    )
                    raise Problem(503, UNAVAILABLE, detail, retry_after=busy.retry_after) from None
                await trio.sleep(max(BACKOFF_SECONDS[failures - 1], busy.retry_after or 0))

    def _made_progress(self) -> None:
        _deadline.get().deadline = trio.current_time() + self._stall_seconds

    async def _send(
        self,
        method: str,
        url: httpx.URL,
        headers: Mapping[str, str],
        body: Body,
        credential: tuple[httpx.URL, str | None],
    ) -> tuple[httpx.Response, httpx.URL]:
        """Send a request, following redirects. Return the open response, and the URL that it came from."""
        for _ in range(MAX_REDIRECTS + 1):
            scheme, host, port = _origin(url)
            if scheme != "https" and not (scheme == "http" and self._plain_http.names(host, port)):
                raise self._problem(
                    "registry_not_allowed",
                    f"led to {host[:100]}:{port} without TLS, and images.plain_http does not list that",
                )
            sent = {**headers, "user-agent": "pinfold", "accept-encoding": "identity"}
            if credential[1] and _origin(url) == _origin(credential[0]):
                sent["authorization"] = credential[1]
            request = httpx.Request(method, url, headers=sent, content=body() if callable(body) else body)
            response = await self._transport.handle_async_request(request)
            status = response.status_code
            if not response.has_redirect_location and status not in (408, 429) and status < 500:
                return response, url
            await response.aclose()
            if not response.has_redirect_location:
                wait = parse_retry_after(response.headers.get("retry-after", ""), datetime.now(UTC))
                raise _Busy(f"it answered {status}", wait)
            url = url.join(response.headers["location"])
        raise self._problem("registry_error", f"redirected more than {MAX_REDIRECTS} times")

    async def _read(self, response: httpx.Response, max_bytes: int) -> bytes:
        content = bytearray()
        async for chunk in response.aiter_raw():
            content += chunk
            if len(content) > max_bytes:
                raise self._problem("registry_error", f"sent a document of more than {max_bytes} bytes")
        return bytes(content)

    async def _authorize(self, challenge: str) -> str | None:
        scheme, parameters = parse_challenge(challenge)
        basic = _basic(self._login) if self._login else None
        if scheme != "bearer" or "realm" not in parameters:
            return basic
        query = {"scope": f"repository:{self._reference.repository}:{self._actions}"} if self._actions else {}
        query |= {key: parameters[key] for key in ("service",) if key in parameters}
        realm = httpx.URL(parameters["realm"]).copy_merge_params(query)
        response, _ = await self._send("GET", realm, {}, None, (realm, basic))
        async with contextlib.aclosing(response):
            if response.status_code != 200:
                return None
            content = await self._read(response, MAX_TOKEN_BYTES)
        with contextlib.suppress(Unreadable):
            answer = parse_json(content)
            token = isinstance(answer, dict) and (answer.get("token") or answer.get("access_token"))
            if isinstance(token, str) and _TOKEN.fullmatch(token):
                return f"Bearer {token}"
        raise self._problem("registry_error", "gave no usable token")

    async def _send_authorized(
        self, method: str, url: httpx.URL, headers: Mapping[str, str], body: Body
    ) -> httpx.Response:
        response, source = await self._send(method, url, headers, body, (self._base, self._authorization))
        if response.status_code == 401 and _origin(source) == _origin(self._base):
            await response.aclose()
            self._authorization = await self._authorize(response.headers.get("www-authenticate", ""))
            if self._authorization:
                response, _ = await self._send(method, url, headers, body, (self._base, self._authorization))
        return response

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, headers: Mapping[str, str], body: Body = None
    ) -> AsyncIterator[httpx.Response]:
        url, optional = self._base.join(path), self._login_is_optional
        response = await self._send_authorized(method, url, headers, body)
        if optional and response.status_code in _DENIED:
            await response.aclose()
            self._give_up_login()
            response = await self._send_authorized(method, url, headers, body)
        async with contextlib.aclosing(response):
            yield response

    def _give_up_login(self) -> None:
        if self._login_is_optional:
            log.warning(
                "%s refused the credential in images.credentials, so the pull goes on without it. Renew it",
                self._reference.registry,
            )
        self._login, self._authorization, self._login_is_optional = None, None, False

    def _denial(self) -> Problem:
        repository, log_in = self._reference.repository, f"`pinfold image login {self._reference.registry}`"
        if not self._actions:
            return self._problem("login_refused", "refused the login. Check the user name and password")
        if self._actions != "pull":
            return self._problem(
                "push_denied", "refused the push. Check the user name, password and repository"
            )
        if self._login:
            return self._problem(
                "login_refused",
                f"does not show {repository} to your login, or has no such repository. Check the name, "
                f"or renew the login with {log_in}",
            )
        return self._problem(
            NOT_PUBLIC,
            f"does not show {repository} to everyone, or has no such repository. Without a login, Pinfold "
            f"pulls public images only; publish it, or use {log_in} or `pinfold image import`",
        )

    def _expect(self, response: httpx.Response, what: str) -> None:
        if response.is_success:
            return
        status = response.status_code
        if status in _DENIED:
            raise self._denial()
        if status == 404:
            raise self._problem(NOT_FOUND, f"has no {what} in {self._reference.repository}")
        raise self._problem("registry_error", f"answered {status} for {what}")

    async def check_login(self) -> None:
        async def attempt() -> None:
            async with self._request("GET", "/v2/", {}) as response:
                if response.status_code == 404:
                    raise self._problem("registry_error", "has no /v2/, so it is no registry. Check the host")
                self._expect(response, "the login")

        await self._retrying(attempt)

    async def log_in_if_public(self, login: Login, *, known: bool) -> None:
        """Use `login` from here on, but only if the registry serves the image anonymously.

        If the image is `known` to be public, a registry that is too busy for anonymous callers need not confirm it.
        """

        async def attempt() -> None:
            # Docker Hub does not count a HEAD against anyone's allowance.
            with contextlib.suppress(*([_Busy] if known else [])):
                async with self._request("HEAD", f"manifests/{self._reference.version}", _ACCEPT) as response:
                    self._expect(response, self._reference.version)

        await self._retrying(attempt)
        self._login, self._authorization, self._login_is_optional = login, None, True

    async def _manifest(self, version: str) -> bytes:
        async def attempt() -> bytes:
            async with self._request("GET", f"manifests/{version}", _ACCEPT) as response:
                self._expect(response, version)
                return await self._read(response, manifests.MAX_DOCUMENT_BYTES)

        text = await self._retrying(attempt)
        if version.startswith("sha256:") and manifests.digest_of(text) != version:
            raise self._problem("digest_mismatch", f"sent a manifest that does not match {version}")
        return text

    async def resolve(self) -> tuple[str, bytes, Manifest]:
        """The reference's own digest, and the manifest for this host's platform."""
        text = await self._manifest(self._reference.version)
        digest = manifests.digest_of(text)
        for _ in range(manifests.MAX_INDEX_DEPTH):
            manifest = await in_thread(manifests.parse_manifest, text)
            if isinstance(manifest, Manifest):
                return digest, text, manifest
            text = await self._manifest(manifests.choose(manifest, ARCHITECTURE).digest)
        raise manifests.bad_image(
            f"The image's indexes are nested more than {manifests.MAX_INDEX_DEPTH} deep."
        )

    async def download(self, blob: Descriptor, draft: PendingBlob, report: Callable[[int], None]) -> None:
        """Fill `draft` and verify it. Each `CHUNK_BYTES` renews the deadline, so a trickle runs out."""
        mismatch = self._problem("digest_mismatch", f"sent a blob that does not match {blob.digest}")

        async def attempt() -> None:
            resume = {"range": f"bytes={draft.size}-"} if draft.size else {}
            async with self._request("GET", f"blobs/{blob.digest}", resume) as response:
                self._expect(response, blob.digest)
                position = draft.size if response.status_code == 206 else 0
                async for chunk in response.aiter_raw(CHUNK_BYTES):
                    if (position := position + len(chunk)) > blob.size:
                        raise mismatch
                    if position > draft.size:  # A registry that ignores Range repeats what is here.
                        await in_thread(draft.write, chunk[draft.size - position :])
                        report(draft.size)
                    self._made_progress()
            if draft.size < blob.size:
                raise _Busy("it hung up")

        await self._retrying(attempt, lambda: draft.size)
        if draft.digest != blob.digest:
            raise mismatch

    async def upload(self, digest: str, size: int, path: Path) -> None:
        async def body() -> AsyncIterator[bytes]:
            for offset in range(0, size, CHUNK_BYTES):
                yield await in_thread(_read_chunk, path, offset)
                self._made_progress()

        async def attempt() -> None:
            async with self._request("HEAD", f"blobs/{digest}", {}) as response:
                if response.is_success:
                    return
            async with self._request("POST", "blobs/uploads/", {}) as response:
                self._expect(response, "place to upload")
            place = httpx.URL(response.headers.get("location", "")).copy_add_param("digest", digest)
            headers = {"content-type": "application/octet-stream", "content-length": str(size)}
            async with self._request("PUT", str(place), headers, body) as response:
                self._expect(response, digest)

        await self._retrying(attempt)

    async def publish(self, text: bytes, media_type: str) -> None:
        async def attempt() -> None:
            path = f"manifests/{self._reference.version}"
            async with self._request("PUT", path, {"content-type": media_type}, text) as response:
                self._expect(response, "the manifest")

        await self._retrying(attempt)


def _read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)

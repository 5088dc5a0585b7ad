"""Asks a git host which commit a ref names. No git runs here, and no object is downloaded.

This happens at submission, before there is a lease or even a pool, so the daemon does it itself,
under the same egress list as the fetch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import httpx
import trio

from pinfold.daemon.areas.builds import ca_bundle, credentials
from pinfold.daemon.config.builds import BuildSettings
from pinfold.daemon.services.outbound import Outbound
from pinfold.isolation.net.dialer import PrivateAddress
from pinfold.isolation.net.trust import tls_failure_reason
from pinfold.isolation.net.upstream import proxy_failure_reason
from pinfold.protocols.addresses import AllowList
from pinfold.protocols.builds import git
from pinfold.protocols.limits import MB
from pinfold.protocols.problems import Problem

RESOLVE_SECONDS = 30
MAX_REDIRECTS = 5
#: This is enough for about a million refs.
MAX_ANSWER_BYTES = 64 * MB

_REFS = "/info/refs?service=git-upload-pack"
_FRAMED = "application/x-git-upload-pack-advertisement"
# Hosts tell git from a browser by this prefix. An encoded answer could unpack to any size.
_HEADERS = {"User-Agent": "git/2 (pinfold)", "Accept-Encoding": "identity"}


@dataclass(frozen=True, slots=True)
class Resolved:
    #: Where the repository is, after any redirect.
    url: str
    commit: str
    #: Whether a credential is bound to the repository.
    private: bool


class _Moved(Exception):
    def __init__(self, location: httpx.URL) -> None:
        self.location = str(location)


def _unavailable(why: str) -> Problem:
    return Problem(502, "git_host_unavailable", f"The git host {why}. Check the URL, or try again later.")


def _unlisted(url: str) -> Problem:
    host, port = git.endpoint(url)
    entry = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    advice = f'Ask the operator to add "{entry}" to [egress] build.'
    return Problem(422, "git_host_not_listed", f"Builds may not reach {entry}. {advice}")


def _check(reply: httpx.Response) -> None:
    if reply.next_request:
        raise _Moved(reply.next_request.url)
    if reply.status_code in (401, 403, 404, 410):
        raise Problem(
            422,
            "repository_not_found",
            "The repository does not exist, or is private. Check the URL; "
            "for a private one, ask the operator to bind a credential to it for this tenant.",
        )
    if reply.status_code != 200:
        raise _unavailable(f"answered with status {reply.status_code}")


async def _read(reply: httpx.Response, feed: Callable[[bytes], None], max_bytes: int) -> None:
    problem = None
    # Leave by cancellation, since breaking out of the loop does not close httpx's nested generators.
    with trio.CancelScope() as scope:
        async for chunk in reply.aiter_raw():
            try:
                if reply.num_bytes_downloaded > max_bytes:
                    detail = f"The git host lists more than {max_bytes:,} bytes of refs. Delete some."
                    raise Problem(422, "source_too_large", detail)
                feed(chunk)
            except Problem as error:
                problem = problem or error
                scope.cancel()
    if problem:
        raise problem


async def _default_branch(client: httpx.AsyncClient, url: str) -> str:
    """Read the default branch from the HEAD file. A host of plain files leaves HEAD out of its list of refs."""
    content = bytearray()
    async with client.stream("GET", f"{url}/HEAD") as reply:
        _check(reply)
        await _read(reply, content.extend, git.MAX_REF_LENGTH)
    return content.decode(errors="replace").removeprefix("ref:").strip()


async def _ask(client: httpx.AsyncClient, url: str, ref: str) -> str:
    async with client.stream("GET", url + _REFS) as reply:
        _check(reply)
        media_type = reply.headers.get("content-type", "")
        if media_type.startswith("text/html"):
            raise git.not_git()
        framed = media_type.startswith(_FRAMED)
        if ref == "HEAD" and not framed:
            ref = await _default_branch(client, url)
        advertisement = git.Advertisement(ref, framed=framed)
        await _read(reply, advertisement.feed, MAX_ANSWER_BYTES)
    return advertisement.commit()


def _unreachable(error: BaseException) -> Problem:
    if why := tls_failure_reason(error):
        return _unavailable(f"has a certificate that the daemon does not trust ({why})")
    why = proxy_failure_reason(error)
    return _unavailable(f"cannot be reached: {why}" if why else "cannot be reached")


async def resolve(
    outbound: Outbound, settings: BuildSettings, listed: AllowList, tenant: str, url: str, ref: str
) -> Resolved:
    transport = await ca_bundle.transport(outbound, settings, listed)
    async with httpx.AsyncClient(
        transport=transport, headers=_HEADERS, trust_env=False, timeout=None
    ) as client:
        with trio.move_on_after(RESOLVE_SECONDS):
            for _ in range(MAX_REDIRECTS + 1):
                if not listed.covers(*git.endpoint(url)):
                    raise _unlisted(url)
                # Looked up afresh at each step, so that no credential follows a redirect.
                client.headers.pop("Authorization", None)
                bindings = credentials.bound(settings, tenant, url)
                for binding in bindings[:1]:
                    credential = await credentials.obtain(outbound, binding, settings)
                    client.headers["Authorization"] = f"Basic {credential.encoded}"
                try:
                    return Resolved(url, await _ask(client, url, ref), bool(bindings))
                except _Moved as moved:
                    url = _follow(url, moved.location)
                except PrivateAddress:
                    raise _unlisted(url) from None
                except httpx.ConnectError as error:
                    raise _unreachable(error) from None
                except (httpx.HTTPError, httpx.InvalidURL):
                    raise _unavailable("broke off its answer") from None
            raise _unavailable(f"redirected more than {MAX_REDIRECTS} times")
    raise _unavailable(f"did not answer within {RESOLVE_SECONDS} seconds")


def _follow(url: str, location: str) -> str:
    try:
        target = git.check_url(location.removesuffix(_REFS))
    except ValueError:
        raise git.not_git() from None
    if not location.endswith(_REFS):
        raise git.not_git()
    if url.startswith("https:") and not target.startswith("https:"):
        raise _unavailable("redirected from HTTPS to plain HTTP")
    return target

"""What a daemon and a worker on another host publish, within the NATS account that only the two of them share.

A worker that hears no daemon makes an `Offer`. The daemon takes it up by sending a `Packet`, and from then on the
packets of that session carry the messages of `wire.py`. Blobs go apart from these, so that they delay no call.
"""

from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, json, msgpack

from pinfold.protocols.worker.specs import ImageBlob, StoredBlob
from pinfold.protocols.worker.wire import VERSION

T = TypeVar("T")

TO_WORKER, TO_DAEMON = "pinfold.calls.worker", "pinfold.calls.daemon"
WANTS, RANGES = "pinfold.blobs.wants", "pinfold.blobs.ranges"
RANGE_BYTES = 512 * 1024

_Count = Annotated[int, Meta(ge=0, le=2**62)]
#: This is restricted because it may be shown to an operator.
_Word = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.+!-]{1,64}\Z")]


class BadMessage(ValueError):
    """No peer that keeps the protocol sends this. The text completes "It sent ..."."""


# These three keep their form in every version.


class Probe(Struct, tag=True, array_like=True):
    """Asks a worker to send an `Offer`."""


class Offer(Struct, tag=True, array_like=True):
    #: The same for every worker process in one state directory. It tells a restarted worker from a second one.
    home: _Word
    #: A ticket is valid for one session.
    ticket: _Word
    version: _Count
    release: _Word
    architecture: _Word


class Refusal(Struct, tag=True, array_like=True):
    home: str
    reason: str
    #: True if another try would not help.
    final: bool


class Session(Struct, frozen=True, array_like=True):
    home: _Word
    ticket: _Word
    #: The daemon's part of the session's identity, since two daemons may see one offer.
    taker: _Word


class Packet(Struct, tag=True, array_like=True):
    """A piece of a session's byte stream. `channel.py` has the rules."""

    session: Session
    round: _Count
    offset: _Count
    data: bytes
    received: _Count
    gap: int
    mark: _Count


class Closed(Struct, tag=True, array_like=True):
    """The worker no longer has this session, or is a new process that never had it."""

    session: Session


class Want(Struct, array_like=True):
    """Asks for `RANGE_BYTES` of a blob. It is asked again if no answer comes."""

    id: _Count
    blob: StoredBlob | ImageBlob
    offset: _Count


class Range(Struct, array_like=True):
    id: int
    data: bytes = b""
    #: The size of the whole blob.
    size: int = 0
    #: Why the range was not sent.
    error: str | None = None


FOR_WORKER: msgpack.Decoder[Any] = msgpack.Decoder(Probe | Refusal | Packet)
FOR_DAEMON: msgpack.Decoder[Any] = msgpack.Decoder(Offer | Packet | Closed)
A_WANT, A_RANGE = msgpack.Decoder(Want), msgpack.Decoder(Range)


def decode(decoder: msgpack.Decoder[T] | json.Decoder[T], data: bytes | bytearray | msgspec.Raw) -> T:
    try:
        return decoder.decode(data)
    except (msgspec.MsgspecError, ValueError, RecursionError, OverflowError) as error:
        raise BadMessage(f"a malformed message ({ascii(str(error))[1:-1][:200]})") from None


def mismatch(offer: Offer, release: str, architecture: str) -> str | None:
    """Why a daemon of this release and architecture can never use the worker."""
    if offer.version != VERSION:
        return (
            f"The worker, Pinfold {offer.release}, speaks version {offer.version} of the wire, and the daemon, "
            f"Pinfold {release}, version {VERSION}. Install the daemon's release on the worker's host."
        )
    if offer.architecture != architecture:
        return (
            f"The worker's host is {offer.architecture}, and the daemon's images are for {architecture}. "
            f"Run the worker on an {architecture} host."
        )
    return None

"""Webhooks, and their signatures, which follow the Standard Webhooks scheme."""

import base64
import hashlib
import hmac
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field

from pinfold.protocols.model import Model, Reply, Time
from pinfold.protocols.tolerance import Open

MAX_WEBHOOKS = 16
MAX_URL_CHARACTERS = 2000
SECRET_PREFIX = "whsec_"
#: A signature that is older than this may be a replay.
TOLERANCE_SECONDS = 300


def endpoint_of(url: str) -> tuple[str, int]:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError("must be an http:// or https:// URL with no user or password")
    return parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)


def _check_url(url: str) -> str:
    endpoint_of(url)
    return url


class Topic(StrEnum):
    #: A run that is not part of a job. `data` is the run.
    RUN = "run.finished"
    #: A verification, conformance, gate or build. `data` has its `id`, its `kind` and an `error` code or null.
    JOB = "job.finished"


class WebhookRequest(Model):
    url: Annotated[
        str, Field(max_length=MAX_URL_CHARACTERS, pattern=r"^[!-\[\]-~]+$"), AfterValidator(_check_url)
    ]
    topics: list[Topic] = Field(default=list(Topic), min_length=1, max_length=len(Topic))


class Webhook(Reply):
    id: str
    url: str
    topics: list[Open[Topic]]
    created_at: Time


class NewWebhook(Webhook):
    secret: str | None = Field(description="Shown once. Null when an idempotency key replays the reply.")


class Delivery(Reply):
    id: str
    topic: Open[Topic]
    subject: str = Field(description="The id of the run or job.")
    created_at: Time
    tries: int
    due_at: Time | None = Field(
        description="When the next try is due. Null once it is delivered or given up."
    )
    delivered_at: Time | None
    error: str | None = Field(description="Why the last try failed.")


def sign(secret: str, delivery_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    """Return the signature headers for one try at a delivery."""
    key = base64.b64decode(secret.removeprefix(SECRET_PREFIX))
    digest = hmac.digest(key, f"{delivery_id}.{timestamp}.".encode() + body, hashlib.sha256)
    signature = f"v1,{base64.b64encode(digest).decode()}"
    return {"webhook-id": delivery_id, "webhook-timestamp": str(timestamp), "webhook-signature": signature}


def verify(secret: str, headers: Mapping[str, str], body: bytes, now: float) -> bool:
    """Check a delivery in a receiver: return whether the daemon signed this body, and recently."""
    given = {name.lower(): value for name, value in headers.items()}
    timestamp = given.get("webhook-timestamp", "")
    if not (timestamp.isdecimal() and len(timestamp) < 20 and abs(now - int(timestamp)) <= TOLERANCE_SECONDS):
        return False
    expected = sign(secret, given.get("webhook-id", ""), int(timestamp), body)["webhook-signature"]
    return hmac.compare_digest(expected.encode(), given.get("webhook-signature", "").encode())

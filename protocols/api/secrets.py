"""A tenant's secrets. A value goes in, and no reply ever holds it."""

from typing import Self

from pydantic import Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from pinfold.protocols.api.files import Content
from pinfold.protocols.model import Reply, Time

MAX_SECRETS = 100
MAX_SECRET_BYTES = 64 * 1024
#: A registry login is stored as a secret named by this prefix and the host. That is not a valid `Name`, so no guest can
#: be given it.
LOGIN_PREFIX = "login:"


class SecretRequest(Content):
    """The value, as `text` or `base64`."""

    #: A blob is not accepted, because blobs are stored unencrypted.
    blob: SkipJsonSchema[None] = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.text is None) == (self.base64 is None):
            raise ValueError("needs exactly one of text and base64")
        return self


class Secret(Reply):
    name: str
    person: str | None = Field(
        default=None, description="The person who owns the secret. Null if it is the whole tenant's."
    )
    usable: bool = Field(
        description="False if the daemon lacks the key that it was encrypted under, as after a restore. Set it again."
    )
    created_at: Time
    updated_at: Time


def command_to_set(name: str) -> str:
    if name.startswith(LOGIN_PREFIX):
        return f"pinfold image login {name.removeprefix(LOGIN_PREFIX)}"
    return f"pinfold secret set {name}"

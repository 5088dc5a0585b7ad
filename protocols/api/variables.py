"""What an agent, or one of its sessions, adds to the environment of the harness."""

from collections.abc import Mapping
from typing import Annotated, Protocol, TypedDict

from pydantic import AfterValidator, Field

from pinfold.protocols.acp.pins import is_reserved
from pinfold.protocols.api.sandboxes import MAX_SECRETS
from pinfold.protocols.api.steps import MAX_LAUNCH_BYTES, Variable, launch_bytes
from pinfold.protocols.model import Argument, Name
from pinfold.protocols.problems import invalid


def _check_free(name: str) -> str:
    if is_reserved(name):
        raise ValueError(f"{name} is set by Pinfold; leave it out, or use another name")
    return name


_Free = Annotated[Variable, AfterValidator(_check_free)]
_CLOSED = Field(json_schema_extra={"additionalProperties": False})
_SECRETS = Field(
    max_length=MAX_SECRETS,
    description="Maps each environment variable to the name of the secret to put in it.",
)

Env = Annotated[dict[_Free, Argument], _CLOSED]
Secrets = Annotated[dict[_Free, Name], _CLOSED, _SECRETS]


class HasVariables(Protocol):
    @property
    def env(self) -> Mapping[str, str]: ...

    @property
    def secrets(self) -> Mapping[str, str]: ...


class Variables(TypedDict):
    env: dict[str, str]
    secrets: dict[str, str]


def laid_over(*layers: HasVariables) -> Variables:
    """Merge layers of variables. Each comes from the last layer that has it, as a value or as a secret."""
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    for layer in layers:
        if both := layer.env.keys() & layer.secrets.keys():
            raise invalid("secrets", f"sets {min(both)}, and so does env; leave one out")
        env = {name: value for name, value in env.items() if name not in layer.secrets} | {**layer.env}
        secrets = {name: value for name, value in secrets.items() if name not in layer.env} | {
            **layer.secrets
        }
    if launch_bytes((), env) > MAX_LAUNCH_BYTES:
        raise invalid("env", f"is over {MAX_LAUNCH_BYTES} bytes in all; pass the data in files")
    if len(secrets) > MAX_SECRETS:
        raise invalid("secrets", f"are more than {MAX_SECRETS} in all; leave some out")
    return {"env": env, "secrets": secrets}

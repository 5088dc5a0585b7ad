"""`[images]`: which registries the daemon may reach, and how large an image may be."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from pinfold.protocols.addresses import Endpoint
from pinfold.protocols.model import Model
from pinfold.protocols.oci.references import parse_name
from pinfold.protocols.problems import Problem


def _registry(text: str) -> str:
    """Check a registry's host, and return it spelled as in references."""
    try:
        if (reference := parse_name(f"{text}/a/b")).repository == "a/b":
            return reference.registry
    except Problem:
        pass
    raise ValueError("must be a registry's host, such as docker.io, with no scheme or path")


class PullCredential(Model):
    """A login that raises the registry's rate limit. It is only ever used for public images."""

    username: str = Field(pattern=r"^[^:]+$")
    #: This file is read at each use.
    password_file: Path


class ImagesConfig(Model):
    #: Registries without TLS. They may be on private addresses.
    plain_http: tuple[Endpoint, ...] = ()
    #: Registries, token services and blob hosts with TLS on private addresses.
    private: tuple[Endpoint, ...] = ()
    credentials: dict[Annotated[str, AfterValidator(_registry)], PullCredential] = Field(default_factory=dict)
    max_size_mb: int = Field(default=10_240, gt=0)
    max_unpacked_mb: int = Field(default=20_480, gt=0)
    max_files: int = Field(default=1_000_000, gt=0)
    #: Pulls and imports in progress, for each tenant.
    max_pending: int = Field(default=16, gt=0)
    stall_seconds: float = Field(default=60, gt=0, le=86_400)
    keep_unused_days: float = Field(default=30, gt=0, le=36_500)

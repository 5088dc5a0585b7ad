"""`[builds]`: the size of a build, and the credentials for private repositories."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from pinfold.daemon.config.network import CaFile
from pinfold.protocols.api.builds import RepositoryUrl
from pinfold.protocols.model import Model, Name


def _check_absolute(path: Path) -> Path:
    if not path.is_absolute():
        raise ValueError("must be a whole path, such as /opt/buildah/bin/buildah")
    return path


class GitHubApp(Model):
    app_id: int | str
    installation_id: int
    private_key_file: Path
    #: GitHub Enterprise Server has its own, at https://HOST/api/v3.
    api_url: RepositoryUrl = "https://api.github.com"


class Binding(Model):
    """A credential that one tenant may use for one repository. Files are read at each use."""

    tenant: Name
    repository: RepositoryUrl
    username: str = Field(default="x-access-token", pattern=r"^[^:]+$")
    token_file: Path | None = None
    github_app: GitHubApp | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.token_file is None) == (self.github_app is None):
            raise ValueError("needs exactly one of token_file and github_app")
        return self


class BuildSettings(Model):
    #: The shape of a build that names none. None means the largest that takes no more than half of the host.
    shape: Name | None = None
    max_timeout_seconds: float = Field(default=3600, gt=0)
    fetch_timeout_seconds: float = Field(default=600, gt=0)
    max_source_mb: int = Field(default=1024, gt=0)
    #: How long a tenant's layer cache is kept after its last build.
    cache_days: float = Field(default=14, gt=0)
    #: Authorities that git hosts are checked against. None means the host's own.
    ca_file: CaFile | None = None
    #: The program that builds. None means the host's own. A change takes a restart.
    buildah: Annotated[Path, AfterValidator(_check_absolute)] | None = None
    credentials: tuple[Binding, ...] = ()

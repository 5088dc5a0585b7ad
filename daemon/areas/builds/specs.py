"""What a build stores, and what its runs report to it. No branch, tag or secret's value is among it."""

from pinfold.protocols.api.builds import Recipe
from pinfold.protocols.api.harnesses import BaseImage, ReleaseContract
from pinfold.protocols.api.runs import Failure
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Reply


class SourceSpec(Reply):
    #: Where the repository is, after any redirect.
    url: str | None = None
    commit: str | None = None
    #: Whether a credential was bound to the repository at submission. Only then is one used, and it decides where the
    #: fetch may run.
    private: bool = True


class CloneSpec(SourceSpec):
    ref: str
    depth: int | None = None
    submodules: bool = False


class BuildSpec(SourceSpec):
    recipe: Recipe
    name: str
    shape: Shape
    timeout_seconds: float
    #: The repository's URL as the user gave it.
    repository: str | None = None
    folder: str | None = None
    #: If these are set, a successful build creates a harness release.
    terms: ReleaseContract | None = None


class Fetched(Reply):
    #: Digests of blobs.
    dockerfile: str
    context: str
    #: Whether ignored files are gone from the context. An earlier release left that to buildah.
    filtered: bool = False
    #: What `buildah --version` said.
    buildah: str = ""


class BakeSpec(Fetched):
    build: BuildSpec
    #: The runtime digest of each image, by the name that the Dockerfile gives it.
    bases: dict[str, str]
    use_cached_steps: bool = True


class BuildFailure(Reply):
    """Where a build's run failed. Without `failure`, the run's ending says why."""

    failure: Failure | None = None
    step: str | None = None
    output: str = ""


class Built(Reply):
    image: str
    runtime_digest: str
    bases: list[BaseImage] = []
    release: str | None = None

"""The requests and replies for images."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from pinfold.protocols.model import Digest, Model, Reply, Time
from pinfold.protocols.tolerance import Open

Source = Literal["builtin", "registry", "import", "build"]
ImageText = Annotated[str, Field(min_length=1, max_length=512)]
MAX_IMAGE_NAMES = 100


class ImageState(StrEnum):
    REGISTERED = "registered"
    PROVISIONING = "provisioning"
    AVAILABLE = "available"
    PROVISIONING_FAILED = "provisioning_failed"

    @property
    def settled(self) -> bool:
        return self in (ImageState.AVAILABLE, ImageState.PROVISIONING_FAILED)


class ImageProgress(Reply):
    """The progress of a pull. Both fields count compressed bytes, so both end at the image's `size_bytes`."""

    downloaded_bytes: int
    unpacked_bytes: int


class ImageView(Reply):
    #: The pinned reference to run it by.
    image: str
    #: The digest of the manifest that runs. It differs from the reference's for a multi-platform image.
    runtime_digest: Digest
    names: list[str] = Field(default=[], description="Each NAME:TAG that means this image in a command.")
    source: Open[Source]
    login: bool = Field(
        default=False,
        description="True if the image was pulled with the tenant's login. It then cannot be used as a checker.",
    )
    state: Open[ImageState]
    state_reason: str | None = None
    person: str | None = Field(default=None, description="Set for a snapshot that only this person has.")
    size_bytes: int
    progress: ImageProgress | None = None
    created_at: Time


class NewImage(Model):
    image: ImageText


class LoginRequest(Model):
    username: Annotated[str, Field(pattern=r"^[^:]+$", max_length=1024)]
    password: Annotated[str, Field(min_length=1, max_length=16384, repr=False)]


class RegistryLogin(Reply):
    registry: str
    secret: str = Field(description="The name under which the tenant's secrets list it.")


class ImportQuery(Model):
    name: ImageText | None = Field(
        default=None, description="The image's name. If the archive has several images, this also picks one."
    )


class Retried(Reply):
    runtime_digest: Digest
    state: Open[ImageState]


class Push(Model):
    #: `registry/repository:tag`
    destination: ImageText
    #: Used for this one push and never stored. By default, the tenant's login.
    username: Annotated[str, Field(max_length=1024)] | None = None
    password: Annotated[str, Field(max_length=16384, repr=False)] | None = None


class Pushed(Reply):
    #: The pinned reference in the registry.
    image: str
    #: Whether the registry shows it to everyone, which another host needs to pull it.
    public: bool

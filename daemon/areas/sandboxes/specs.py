"""A kept sandbox as it is stored. It names its secrets, and never holds one."""

from pinfold.protocols.api.sandboxes import Action
from pinfold.protocols.limits import Shape
from pinfold.protocols.model import Reply


class KeptSpec(Reply):
    image: str
    runner: str = ""
    shape: Shape
    pool: str | None
    user: str | None
    env: dict[str, str]
    secrets: dict[str, str]
    egress: list[str] | None
    #: The digest of a tar.
    workspace: str | None
    on_idle: Action
    on_timeout: Action


class StretchSpec(Reply):
    """The spec of the run that holds a kept sandbox's lease, from a start or a resume until a pause or the end."""

    sandbox: str
    kept: KeptSpec
    #: The digest of the files that it starts from, unless it starts from its image.
    saved: str | None = None

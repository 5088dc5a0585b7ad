"""A session as it is stored. It names its secrets, and never holds one."""

from secrets import token_urlsafe

from pinfold.protocols.acp.pins import Pins
from pinfold.protocols.model import Reply


def new_token() -> str:
    return f"pfs_{token_urlsafe(32)}"


class Earlier(Reply):
    """The earlier session that this one resumes."""

    session: str
    conversation: str
    #: The digests of the tars to start from.
    workspace: str | None
    home: str | None
    #: It needed a trusted worker. Its files may hold a secret that the agent is no longer given.
    private: bool = False


class SessionSpec(Reply):
    pins: Pins
    #: The digest of the tar that its conversation began with.
    workspace: str | None = None
    #: The session's own part of the variables in `pins`. It passes to a session that resumes this one.
    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    earlier: Earlier | None = None
    #: The token for the gateway, which only the sandbox can reach. A resuming session keeps it, since an agent that
    #: logs in saves it.
    token: str | None = None

    @property
    def files(self) -> tuple[str | None, str | None]:
        """The digests of the workspace and the home that it starts from."""
        return (self.earlier.workspace, self.earlier.home) if self.earlier else (self.workspace, None)

"""`[sessions]`: what bounds every session, whatever its agent says."""

from pydantic import Field

from pinfold.protocols.acp.conversation import Bounds
from pinfold.protocols.limits import MB
from pinfold.protocols.model import Model, Number

_DEFAULT = Bounds()


class SessionSettings(Model):
    handshake_seconds: Number = Field(default=_DEFAULT.handshake_seconds, gt=0)
    grace_seconds: Number = Field(default=_DEFAULT.grace_seconds, gt=0)
    max_events: int = Field(default=_DEFAULT.max_events, ge=100)
    max_log_mb: int = Field(default=_DEFAULT.max_log_bytes // MB, ge=1)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.handshake_seconds, self.grace_seconds, self.max_events, self.max_log_mb * MB)

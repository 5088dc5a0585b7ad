"""What the registry, the scheduler and the store all say of a worker."""

from enum import StrEnum

#: The name of the worker on the daemon's host.
LOCAL = "local"


class Availability(StrEnum):
    """Only a worker that is ready gets new work."""

    READY = "ready"
    DRAINING = "draining"
    #: It keeps failing to start sandboxes.
    SET_ASIDE = "set aside"
    AWAY = "away"

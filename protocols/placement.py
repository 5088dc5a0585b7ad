"""The terms for workers that the registry, the scheduler and the store share."""

from enum import StrEnum

#: The name of the worker on the daemon's host.
LOCAL = "local"


class Availability(StrEnum):
    """Whether a worker can take work. Only one that is ready gets new work."""

    READY = "ready"
    DRAINING = "draining"
    #: The worker keeps failing to start sandboxes.
    SET_ASIDE = "set aside"
    AWAY = "away"

"""How a call to a worker fails. The class says whose fault it is, and the message is a sentence for a user."""


class WorkerError(Exception):
    """The base of a worker's errors. Raised directly, it is a fault in the worker's code, and the log has the cause."""


class SandboxLost(WorkerError):
    """The sandbox no longer exists, or the worker that had it has died."""


class StartError(WorkerError):
    """The sandbox could not be prepared. A less isolated one is never used in its place."""


class HostFault(WorkerError):
    """The worker's host is short of disk, memory or descriptors, or is failing. The guest is not to blame."""


class HostUnavailable(HostFault):
    """Any other work would fail just the same, and this work may succeed later."""


class HostDiskFull(HostUnavailable):
    pass


class NoSuchFile(WorkerError):
    pass


class BadFiles(WorkerError):
    """A file, folder or tar breaks a rule or a limit."""


class OverQuota(WorkerError):
    """The files would take the sandbox past its disk, so none was written."""


class BadImage(WorkerError):
    """The image is malformed, hostile or over a limit. Trying again will not help."""


class StreamBroken(WorkerError):
    """The guest's end of a connection has gone."""


#: The error classes, by the name that crosses the wire.
ERRORS: dict[str, type[WorkerError]] = {
    error.__name__: error
    for error in (
        *(WorkerError, SandboxLost, StartError, HostFault, HostUnavailable, HostDiskFull),
        *(NoSuchFile, BadFiles, OverQuota, BadImage, StreamBroken),
    )
}

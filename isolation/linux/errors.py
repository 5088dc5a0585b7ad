"""The ways in which isolation fails. None has a weaker sandbox as its fallback."""


class UnsupportedHost(Exception):
    """This host cannot isolate a guest, so the daemon must not start."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause = cause
        self.fix = fix


class StartError(Exception):
    """One sandbox could not be prepared."""

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail


class ResourcesExhausted(StartError):
    """It may be for want of something that other sandboxes hold."""

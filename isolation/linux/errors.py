"""A host that cannot confine a guest is refused. There is no weaker sandbox to fall back on."""


class UnsupportedHost(Exception):
    """This host cannot isolate a guest, so the worker must not start."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.cause = cause
        self.fix = fix

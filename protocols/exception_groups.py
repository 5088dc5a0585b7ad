"""Unwraps the exception groups that nurseries raise, for callers that want the cause."""


def first_error(error: BaseException) -> BaseException:
    """The first exception inside a group, however nested. Any other exception is returned as it is."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error

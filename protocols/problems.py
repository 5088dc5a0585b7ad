"""The one error that users see. Over HTTP it is an RFC 9457 problem document."""

from pinfold.protocols.model import Reply


class FieldError(Reply):
    field: str
    message: str


class ProblemDocument(Reply):
    type: str = "about:blank"
    title: str
    status: int
    code: str
    detail: str
    errors: tuple[FieldError, ...] = ()


class Problem(Exception):
    """A refusal. `code` is stable for programs; `detail` names the cause and the fix for people."""

    def __init__(
        self,
        status: int,
        code: str,
        detail: str,
        *,
        errors: list[FieldError] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.errors = errors or []
        self.retry_after = retry_after


def invalid(field: str, message: str, code: str = "invalid_request") -> Problem:
    return Problem(422, code, f"{field}: {message}", errors=[FieldError(field=field, message=message)])


def not_found(noun: str, name: str) -> Problem:
    """Make a 404. Something that belongs to another tenant gets the same error as something missing."""
    return Problem(404, "not_found", f"There is no {noun} {name!r}. Check the name and the token's tenant.")

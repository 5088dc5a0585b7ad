"""Python code in a kept sandbox, with its state kept between calls."""

import base64
from typing import Annotated, Literal

from pydantic import Field

from pinfold.protocols.api.sandboxes import GuestPath, User
from pinfold.protocols.api.steps import Environment
from pinfold.protocols.limits import MB
from pinfold.protocols.model import Model, Name, Number, Reply
from pinfold.protocols.tolerance import Open

DEFAULT_CONTEXT = "default"
MAX_CODE_CHARACTERS = MB
MAX_CODE_SECONDS = 3600

CodeEnding = Literal["finished", "timed_out", "lost"]


class ContextQuery(Model):
    context: Name = Field(
        default=DEFAULT_CONTEXT, description="The context's name. Each context is a separate interpreter."
    )


class Code(ContextQuery):
    code: Annotated[str, Field(max_length=MAX_CODE_CHARACTERS)]
    timeout_seconds: Number = Field(
        default=120, gt=0, le=MAX_CODE_SECONDS, description="The code is interrupted after this long."
    )
    env: Environment = Field(default={}, description="Environment variables for this call only.")
    cwd: GuestPath | None = Field(
        default=None, description="The working directory. The context stays there afterwards."
    )
    user: User | None = Field(default=None, description="A context keeps the user of its first call.")


class CodeValue(Reply):
    """A value that the code displayed, such as a figure or its last expression."""

    main: bool = Field(default=False, description="True for the value of the last expression.")
    data: dict[str, str] = Field(
        description="The value, keyed by media type. PNG, JPEG and PDF are in base64."
    )

    @property
    def text(self) -> str:
        return self.data.get("text/plain", "")

    @property
    def png(self) -> bytes | None:
        return base64.b64decode(self.data["image/png"]) if "image/png" in self.data else None


class CodeError(Reply):
    name: str
    message: str
    traceback: str = ""


class CodeResult(Reply):
    stdout: str = ""
    stderr: str = ""
    results: list[CodeValue] = []
    error: CodeError | None = None
    ending: Open[CodeEnding] = Field(
        default="finished", description="How the call ended. After `lost`, the interpreter's state is gone."
    )
    fresh: bool = Field(
        default=False, description="True if the call began in a new interpreter, with no state."
    )
    truncated: bool = Field(default=False, description="Output or results over the limits were left out.")

    @property
    def text(self) -> str | None:
        """The last expression's value, as Python shows it."""
        return next((value.text for value in self.results if value.main), None)

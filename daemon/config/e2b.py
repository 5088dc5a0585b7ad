"""`[e2b]`: a listener for programs that were written for E2B's SDKs."""

from typing import Annotated

from pydantic import AfterValidator

from pinfold.daemon.config.host import check_address
from pinfold.protocols.api.runs import DEFAULT_IMAGE, ImageReference
from pinfold.protocols.model import Model

#: What the SDKs ask for when a program names no template.
_DEFAULT_TEMPLATES = dict.fromkeys(("base", "code-interpreter-v1"), DEFAULT_IMAGE)


class E2bSettings(Model):
    listen: Annotated[str, AfterValidator(check_address)] | None = None
    #: Any other template is taken for an image's name.
    templates: dict[str, ImageReference] = {}

    def image_of(self, template: str) -> str:
        return (_DEFAULT_TEMPLATES | self.templates).get(template, template)

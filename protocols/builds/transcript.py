"""A build's output as its owner sees it: whole lines, with secrets replaced, and the step that it ended in."""

import codecs
import re
from collections.abc import Mapping

MAX_LOG_CHARACTERS = 4 * 1024 * 1024
#: A line is held until it ends, or until it is this long.
MAX_LINE_CHARACTERS = 16 * 1024
TAIL_CHARACTERS = 4096
MAX_STEP_CHARACTERS = 500

#: It follows on the same line if the step before printed no line ending.
_STEP = re.compile(r"(?:\[\d+/\d+\] )?STEP \d+/\d+: .*\n?")


class Transcript:
    def __init__(self, replacements: Mapping[str, str]) -> None:
        self._replacements = replacements
        self._held_back = max(map(len, replacements), default=0)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pending = ""
        self._room = MAX_LOG_CHARACTERS
        #: The step that began last, if any has, and the end of what has been printed since.
        self.step: str | None = None
        self.output = ""

    def feed(self, data: bytes) -> str:
        """Take more output, and return the text that can be shown now. Empty `data` marks the end."""
        text = self._pending + self._decoder.decode(data, final=not data)
        cut = max(text.rfind("\n"), text.rfind("\r")) + 1 if data else len(text)
        if len(text) - cut > MAX_LINE_CHARACTERS + self._held_back:
            # What stays could be the first half of a secret.
            text = self._replace(text)
            cut = max(len(text) - self._held_back, 0)
            text, self._pending = text[:cut], text[cut:]
        else:
            # A line is searched only when it is whole, since one secret may begin another.
            text, self._pending = self._replace(text[:cut]), text[cut:]
        self._follow(text)
        if self._room < 0:
            return ""
        shown, self._room = text[: self._room], self._room - len(text)
        return shown if self._room >= 0 else f"{shown}\n[The rest of the output is left out.]\n"

    def _replace(self, text: str) -> str:
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def _follow(self, text: str) -> None:
        for match in list(_STEP.finditer(text))[-1:]:
            self.step, self.output, text = match[0].strip()[:MAX_STEP_CHARACTERS], "", text[match.end() :]
        self.output = (self.output + text)[-TAIL_CHARACTERS:]

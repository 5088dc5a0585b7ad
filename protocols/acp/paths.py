"""Rewrites the paths in an ACP message from one side's folder to the other's."""

import posixpath
import re
from typing import Any
from urllib.parse import quote, unquote

#: These keys hold a file's content, or an id that must come back as it was sent, so they are not rewritten.
_VERBATIM = frozenset({"oldText", "newText", "data", "blob", "text", "toolCallId", "optionId", "value"})


class Translation:
    def __init__(self, source: str, target: str) -> None:
        self._source, self._target = source.rstrip("/"), target.rstrip("/")
        # Match the folder only where it is not inside a longer path or a URL, and not the start of a longer name.
        self._mention = re.compile(rf"(?<![\w./~-]){re.escape(self._source)}(?![\w-]|\.\w)")

    def path(self, text: str) -> str:
        """Rewrite `text` if it is a path or a file URI within the source folder."""
        if text.startswith("file:///"):
            place, mark, fragment = text.removeprefix("file://").partition("#")
            moved = self.path(plain := unquote(place))
            return text if moved == plain else f"file://{quote(moved, errors='replace')}{mark}{fragment}"
        inside = self._source + "/"
        if (text + "/").startswith(inside) and (posixpath.normpath(text) + "/").startswith(inside):
            return self._target + text.removeprefix(self._source)
        return text

    def prose(self, text: str) -> str:
        return self._mention.sub(lambda _: self._target, text)

    def message(self, value: Any, key: str = "", spoken: bool = False) -> Any:
        """Rewrite every path in a message, and mentions of the folder in text for people.

        File content is left alone.
        """
        if isinstance(value, dict):
            if str(value.get("sessionUpdate")).endswith("_chunk") or "prompt" in value:
                spoken = True
            return {k: self.message(v, k, spoken and k != "resource") for k, v in value.items()}
        if isinstance(value, list):
            return [self.message(item, key, spoken) for item in value]
        if not isinstance(value, str):
            return value
        if key == "title" or (key == "text" and spoken):
            return self.prose(value)
        return value if key in _VERBATIM or "\n" in value else self.path(value)

"""How much content a request or a reply holds, for when the provider does not say."""

import json
from typing import Any

#: What a large image costs. Encoded media and encrypted reasoning never count as more than this.
ATTACHMENT_BYTES = 6400

_LABELS = (
    *("type", "role", "id", "call_id", "tool_use_id", "tool_call_id", "model", "status", "object"),
    *("finish_reason", "stop_reason", "media_type", "format", "detail", "finishReason", "mimeType"),
)
_MAX_LABEL_CHARACTERS = 100
_OPAQUE = ("file_data", "encrypted_content", "signature", "thoughtSignature", "thought_signature")
#: The model reads the values of these keys as JSON text.
_DOCUMENTS = ("input", "input_schema", "parameters", "schema", "args", "response", "parametersJsonSchema")
_URLS = ("url", "image_url", "audio_url")


def _is_attachment(holder: dict[str, Any], key: str, text: str) -> bool:
    if key == "data":
        # Audio and Gemini's media have no type. A document of type `text` holds its text here.
        return holder.get("type") in ("base64", "redacted_thinking", "input_audio", None)
    if key == "result":
        return holder.get("type") == "image_generation_call"
    return key in _OPAQUE or (key in _URLS and text.startswith("data:"))


def content_bytes(value: Any) -> int:
    """Count the bytes of text that a model reads or writes, without the JSON around it."""
    size, waiting = 0, [value]
    while waiting:
        one = waiting.pop()
        if isinstance(one, str):
            size += len(one) if one.isascii() else len(one.encode(errors="replace"))
        elif isinstance(one, list):
            waiting += one
        elif isinstance(one, dict):
            for key, member in one.items():
                if isinstance(member, str) and _is_attachment(one, key, member):
                    size += min(len(member), ATTACHMENT_BYTES)
                elif key in _DOCUMENTS and isinstance(member, dict):
                    waiting.append(json.dumps(member, separators=(",", ":"), ensure_ascii=False))
                elif not (
                    key in _LABELS and isinstance(member, str) and len(member) <= _MAX_LABEL_CHARACTERS
                ):
                    waiting.append(member)
    return size

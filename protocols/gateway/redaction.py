"""Keeps a key out of a reply. Servers do quote the key back, in errors most of all."""

MASK = b"[redacted]"
#: A shorter key is a placeholder such as `none` or `EMPTY`. Masking it would corrupt ordinary text.
MIN_SECRET_BYTES = 8


class Redactor:
    """Masks a secret in a stream.

    It holds back only a tail that could begin the secret, so no whole event is delayed.
    """

    def __init__(self, secret: str | None) -> None:
        self._secret = secret.encode() if secret and len(secret) >= MIN_SECRET_BYTES else b""
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        if not self._secret:
            return chunk
        *before, last = (self._held + chunk).split(self._secret)
        cut = last.find(self._secret[0], max(0, len(last) - len(self._secret) + 1))
        while cut != -1 and not self._secret.startswith(last[cut:]):
            cut = last.find(self._secret[0], cut + 1)
        last, self._held = (last, b"") if cut == -1 else (last[:cut], last[cut:])
        return MASK.join([*before, last])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return held


def redact(data: bytes, secret: str | None) -> bytes:
    redactor = Redactor(secret)
    return redactor.feed(data) + redactor.flush()

"""Server-sent events, from bytes that arrive in pieces of any size."""

import codecs


class EventReader:
    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[tuple[str, str]]:
        """The name and data of each event that this piece completes."""
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        events = []
        for part in piece.splitlines(keepends=True):  # unlike text, only at CR and LF
            self._partial.append(part)
            if not part.endswith((b"\n", b"\r")):
                break
            line = b"".join(self._partial).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
            self._partial.clear()
            field, _, value = line.partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line and (self._name or self._data):
                name, data = self._name, b"\n".join(self._data)
                events.append((name.decode(errors="replace"), data.decode(errors="replace")))
                self._name, self._data = b"", []
        return events

"""Reads the headers of WebSocket frames (RFC 6455, 5.2), to know a message's size before its bytes are taken in."""

_FINAL = _MASKED = 0x80
_OPCODE = 0x0F
_CONTROL = _CLOSE = 0x08
_LENGTH_BYTES = {126: 2, 127: 8}
_LONGEST_HEADER = 14
_FRAGMENT_BYTES = 64  # The least that keeping a fragment costs


class FrameMeter:
    """It checks nothing: the WebSocket library parses the same bytes."""

    def __init__(self) -> None:
        self.received = 0
        self.messages = 0  # That have arrived whole
        self.size = 0  # Of the unfinished message, as far as its headers have told
        self.is_exact = True  # No further fragment will add to `size`
        self.missing = 0  # Bytes of the present frame
        self.saw_close = False
        self._header = b""  # The start of one
        self._ends_message = False

    @property
    def is_between_messages(self) -> bool:
        return not (self.size or self.missing or self._header)

    def feed(self, data: bytes) -> None:
        self.received += len(data)
        at = 0
        while at < len(data):
            if not self.missing:
                at += self._read_header(data[at : at + _LONGEST_HEADER])
            taken = min(self.missing, len(data) - at)
            at += taken
            self.missing -= taken
            if self._ends_message and not self.missing:
                self.messages += 1
                self.size, self._ends_message = 0, False

    def _read_header(self, data: bytes) -> int:
        """Returns how much of `data` belongs to the header."""
        known, header = len(self._header), self._header + data
        second = header[1] if len(header) > 1 else 0
        length_bytes = _LENGTH_BYTES.get(second & ~_MASKED, 0)
        end = 2 + length_bytes + (4 if second & _MASKED else 0)
        if len(header) < end:
            self._header = header
            return len(data)
        self._header = b""
        self.missing = int.from_bytes(header[2 : 2 + length_bytes]) if length_bytes else second & ~_MASKED
        self.saw_close |= header[0] & _OPCODE == _CLOSE
        if not header[0] & _CONTROL:
            self.is_exact = self._ends_message = bool(header[0] & _FINAL)
            self.size += self.missing if self.is_exact else max(self.missing, _FRAGMENT_BYTES)
        return end - known

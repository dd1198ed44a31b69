"""From a recogniser's token ids to text."""

import re
from collections.abc import Iterable, Sequence

BLANK, UNKNOWN = 0, "<unk>"
WORD_START = "▁"

_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # A character that has no token is spelled in these.


def text_of(tokens: Sequence[str], ids: Iterable[int]) -> str:
    """`tokens` is `Model.tokens`."""
    pieces = (tokens[each] for each in ids if each != BLANK)
    spelled = (bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(piece)) else piece.encode() for piece in pieces)
    return " ".join(b"".join(spelled).decode(errors="ignore").replace(WORD_START, " ").split())

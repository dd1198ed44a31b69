"""From a recogniser's token ids to text, for the server and its clients alike."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

BLANK, UNKNOWN = 0, "<unk>"
WORD_START = "▁"

_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # A character that has no token is spelled in these.


def text_of(tokens: Sequence[str], ids: Iterable[int]) -> str:
    """`tokens` is the model's list of them. An array of ids may have any shape."""
    pieces = (tokens[each] for each in (ids.flat if isinstance(ids, np.ndarray) else ids) if each != BLANK)
    spelled = (bytes.fromhex(byte[1]) if (byte := _BYTE.fullmatch(piece)) else piece.encode() for piece in pieces)
    return " ".join(b"".join(spelled).decode(errors="ignore").replace(WORD_START, " ").split())

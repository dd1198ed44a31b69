"""From a recogniser's token ids to text, for the server and its clients alike."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

BLANK, UNKNOWN = 0, "<unk>"
WORD_START = "▁"
WORD_CHARACTERS = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese have no spaces, so each of these is a word.

_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # A character that has no token is spelled in these.
_STARTS_WORD = re.compile(f"[{WORD_START} {WORD_CHARACTERS}]")


def text_of(tokens: Sequence[str], ids: Iterable[int]) -> str:
    """`tokens` is the model's list of them. An array of ids may have any shape."""
    flat = ids.flat if isinstance(ids, np.ndarray) else ids
    return as_text(b"".join(spell(tokens[each])[0] for each in flat if each != BLANK))


@lru_cache(1 << 14)
def spell(token: str) -> tuple[bytes, bool]:
    """Its UTF-8, and whether it starts a word."""
    if byte := _BYTE.fullmatch(token):
        return bytes.fromhex(byte[1]), byte[1] == "20"
    return token.replace(WORD_START, " ").encode(), bool(_STARTS_WORD.match(token))


def as_text(spelled: bytes | bytearray) -> str:
    return " ".join(spelled.decode(errors="ignore").replace(WORD_START, " ").split())

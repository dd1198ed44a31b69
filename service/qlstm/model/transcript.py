"""From a recogniser's token ids to text."""

from qlstm.tokens import BLANK, UNKNOWN, WORD_START, text_of

__all__ = ["BLANK", "UNKNOWN", "WORD_START", "text_of"]

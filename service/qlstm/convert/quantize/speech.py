"""What differs in changing a recogniser's precision: its audio, its layers, and an error that is counted in words."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qlstm.model import Array, Model
from qlstm.model.wiring import FIRST_LAYER
from qlstm.tokens import WORD_CHARACTERS, text_of

MOST_SECONDS = 300  # More adds little to the ranges, and a large model takes about as long as this to run on it.
_PIECE_SECONDS, _FEWEST_PIECES = 10, 5
_WORD = re.compile(f"[{WORD_CHARACTERS}]|[^ {WORD_CHARACTERS}]+")


class WordErrors(NamedTuple):
    words: int  # of the source model
    differing: int  # Those that the converted model changes, leaves out or adds

    def __str__(self) -> str:
        if not self.words:
            return f"The source hears no word there, and the converted model {self.differing:,}. Calibrate on speech."
        share = self.differing / self.words
        return f"Words that differ from the source's: {share:.1%} ({self.differing:,} of {self.words:,})."


def equal_pieces(model: Model, streams: Sequence[Array]) -> list[Array]:
    """The recordings end to end, in pieces of one length, which can run side by side. A long whole is sampled."""
    if not streams:
        return []
    steps, rate = np.concatenate(streams), (model.sample_rate or 1) / model.input.size
    length = max(min(int(_PIECE_SECONDS * rate), len(steps) // _FEWEST_PIECES), 1)
    count = min(len(steps) // length, int(MOST_SECONDS * rate) // length)
    return [steps[start : start + length] for start in np.linspace(0, len(steps) - length, count).astype(int)]


def search_layers(model: Model) -> set[int]:
    """The indices of the layers that choose a recogniser's tokens. Any other model has none."""
    if not model.tokens:
        return set()
    last = model.wiring.result.sources[-1] - FIRST_LAYER
    return {index for indices, is_loop in model.groups if is_loop and last in indices for index in indices}


def word_errors(model: Model, expected: Array, found: Array) -> WordErrors:
    """From the token ids of the same streams, as [streams, ...]."""
    sources, results = (
        [_WORD.findall(text_of(model.tokens, stream.ravel().tolist())) for stream in ids] for ids in (expected, found)
    )
    return WordErrors(sum(map(len, sources)), sum(map(edit_distance, sources, results)))


def edit_distance(one: Sequence[str], other: Sequence[str]) -> int:
    row = list(range(len(other) + 1))
    for count, word in enumerate(one, 1):
        above, row = row, [count]
        for place, each in enumerate(other):
            row.append(min(above[place] + (word != each), above[place + 1] + 1, row[-1] + 1))
    return row[-1]

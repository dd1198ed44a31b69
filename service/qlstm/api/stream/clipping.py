"""Counts the clipped values of rows that have been answered."""

from qlstm.model import Array, Model
from qlstm.model.clipping import count_clipped
from qlstm.sessions.interface import Integers, Status


def clipped_counts(values: Array, model: Model, offsets: Integers, status: Array) -> Integers:
    """For `values[B,N]` as they were sent, which brought their sessions to `offsets`. A refused row's count is 0."""
    counts = count_clipped(model, values, (offsets - values.shape[1]) % model.input.size)
    counts[status > Status.REPEATED] = 0
    return counts

"""Counts the input values that the host clipped, in rows that have been answered."""

from qlstm.model import Array, Model
from qlstm.model.clipping import count_clipped_input
from qlstm.sessions.messages import Integers, Status


def clipped_counts(values: Array, model: Model, status: Array) -> Integers:
    """For `values[B,N]` as they were sent. A refused row's count is 0."""
    counts = count_clipped_input(model, values)
    counts[status > Status.REPEATED] = 0
    return counts

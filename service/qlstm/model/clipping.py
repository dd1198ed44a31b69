"""Counts the real input values that the host clips, for a model that takes codes. The device counts all others."""

import numpy as np

from qlstm.model.model import Model
from qlstm.model.signal import Array


def clips_input(model: Model, values: Array) -> bool:
    """Whether `Model.encode` makes codes of input of this type."""
    return model.input.quantized and model.is_real(values)


def count_clipped_input(model: Model, values: Array) -> Array:
    """How many of each row's values are clipped, as int64 [B], for `values` [B, ...] as the user sent them."""
    if not values.size or not clips_input(model, values):
        return np.zeros(len(values), np.int64)
    low, high = model.input.real_range * (32768 if values.dtype == np.int16 else 1)
    counts: Array = ((values < low) | (values > high)).reshape(len(values), -1).sum(axis=1, dtype=np.int64)
    return counts

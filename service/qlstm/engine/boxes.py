"""Finds the strides in lists of indices, so that a kernel needs no table for a slice, a transposition or a pad."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qlstm.model import Array
from qlstm.model.wiring import source_of

AXES = 4  # EACH_POINT in kernels/fused_points.cl has this many axes.
_MAX_BOXES = 4  # Each box is another loop to compile.


class Box(NamedTuple):
    """A range of entries over which the indices of every list follow `first + point @ strides`."""

    entries: slice
    shape: tuple[int, ...]
    strides: Array  # [list, axis]


def find_boxes(lists: Array) -> list[Box] | None:
    """Cuts [list, entry] into a few boxes, or returns None if it would take too many."""
    boxes: list[Box] = []
    start = 0
    while start < lists.shape[1]:
        if len(boxes) == _MAX_BOXES:
            return None
        shape, strides = _leading_box(lists[:, start:])
        boxes.append(Box(slice(start, start := start + math.prod(shape)), shape, strides))
    return boxes


def _leading_box(lists: Array) -> tuple[tuple[int, ...], Array]:
    """Grows a box from the innermost axis out: each axis repeats the box so far for as long as the lists do."""
    shape, strides = [1] * AXES, np.zeros((len(lists), AXES), np.int64)
    for axis in reversed(range(AXES)):
        size = math.prod(shape)
        blocks = lists[:, : lists.shape[1] // size * size].reshape(len(lists), -1, size)
        if blocks.shape[1] < 2:
            break
        moves = np.diff(blocks, axis=1)
        repeats = (moves == moves[:, :1, :1]).all(axis=(0, 2))
        shape[axis] = 1 + int(np.append(repeats, False).argmin())
        if shape[axis] == 1:
            break
        strides[:, axis] = moves[:, 0, 0]
    return tuple(shape), strides


def places_by_sources(operands: Array) -> Iterator[Array]:
    """Splits the places of the labels [operand, place], so that within a part each operand has one source."""
    kinds = np.zeros(operands.shape[1], np.int64)
    for sources in source_of(operands):
        if sources.min() != sources.max():
            kinds = np.unique((kinds << 32) + sources, return_inverse=True)[1]
    return (np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1))

"""Splits a model's `state` layers by where their values come from, which shows what is really on a loop.

One state often packs many caches. Taken whole, it would join all of their layers into one loop.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qlstm.engine.operation import StatePlace
from qlstm.model import Array, Model, State
from qlstm.model.wiring import FIRST_LAYER, labels_of, source_of

_MAX_LINES = 64  # Each is a stage to compile, and may be a launch.
_MAX_COPIES = 4  # Lines that branch each hold the part that they share.


class DelayLine(NamedTuple):
    """In each step it drops its oldest values, and takes those of `feed` at its end."""

    holds: Array  # the labels of the states' values, oldest first
    places: Array  # where those lie in a session's row, counted in floats
    feed: Array  # labels


def delay_lines(model: Model, places: Sequence[StatePlace]) -> list[DelayLine]:
    """Every value of the model's states is in at least one of the lines."""
    states = [
        DelayLine(
            labels_of(source, wire.size),
            np.arange(wire.size, dtype=np.int32) + place.offsets["value"] // 4,
            wire.labels,
        )
        for source, (layer, wire, place) in enumerate(
            zip(model.layers, model.wiring.reads, places, strict=True), FIRST_LAYER
        )
        if isinstance(layer, State)
    ]
    holds, row_places, feed = map(np.concatenate, zip(*states, strict=True))
    # A value either takes another value of a state, which is its parent, or is the first of a line.
    found = np.minimum(np.searchsorted(holds, feed), len(holds) - 1)
    is_first = holds[found] != feed
    parents = np.where(is_first, np.arange(len(holds)), found)
    ancestors, depths = _ancestors(parents, is_first)
    firsts = ancestors[-1]

    is_last = is_first[firsts]
    circling = np.flatnonzero(~is_last)  # These only ever pass from state to state.
    is_last[parents[~is_first]] = False
    lasts = np.flatnonzero(is_last)
    lasts = lasts[np.argsort(feed[firsts[lasts]], kind="stable")]
    kinds = (source_of(feed[firsts[lasts]]) << 32) + depths[lasts]
    if len(np.unique(kinds)) > max(_MAX_LINES, len(states)) or depths[lasts].sum() > _MAX_COPIES * len(holds):
        return states

    paths = [circling[None]] if circling.size else []
    for kind in np.unique(kinds):
        path = lasts[None, kinds == kind]
        depth = depths[path[0, 0]]
        for jump in ancestors:
            path = np.concatenate([path, jump[path]])[:depth]
        paths.append(path)
    return [DelayLine(holds[path.ravel()], row_places[path.ravel()], feed[path[-1]]) for path in paths]


def _ancestors(parents: Array, is_first: Array) -> tuple[list[Array], Array]:
    """Each value's ancestor 1, 2, 4 and more steps back, up to its line's first; and by how many steps it is late."""
    ancestors, distances, settled = [parents], (~is_first).astype(np.int64), 0
    while settled < (settled := int(is_first[jump := ancestors[-1]].sum())):
        distances += distances[jump]
        ancestors.append(jump[jump])
    return ancestors, distances + 1

"""Large copies, shared among a few threads. One core moves memory far more slowly than a GPU uses it."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

THREADS = max(1, min(4, (os.cpu_count() or 1) // 4))
PART_BYTES = 512 << 10  # A smaller part is copied before another thread has woken up.
_ALL = slice(None)
_helpers = ThreadPoolExecutor(3, "qlstm-copy")


def in_parts(copy: Callable[[slice], object], rows: NDArray[Any]) -> None:
    """Calls `copy` with slices that cover `rows`. No thread is still at work when it returns or raises."""
    parts = min(THREADS, rows.nbytes // PART_BYTES, len(rows))
    if parts < 2:
        copy(_ALL)
        return
    own, *others = (slice(*ends) for ends in pairwise(len(rows) * part // parts for part in range(parts + 1)))
    futures = []
    try:
        for part in others:
            futures.append(_helpers.submit(copy, part))
        copy(own)
    finally:
        wait(futures)
    for future in futures:
        future.result()


def gather(source: NDArray[Any], places: NDArray[np.int64]) -> NDArray[Any]:
    """`source[places]`"""
    if THREADS == 1 or len(places) * source.shape[1] * source.itemsize < 4 * PART_BYTES:
        return source[places]  # The parts are copied twice, which only many threads make up for.
    rows = np.empty((len(places), source.shape[1]), source.dtype)
    in_parts(lambda part: rows.__setitem__(part, source[places[part]]), rows)
    return rows


def scatter(target: NDArray[Any], places: NDArray[np.int64] | None, rows: NDArray[Any]) -> None:
    """`target[places] = rows`, or all of `target` without places."""
    in_parts(lambda part: target.__setitem__(part if places is None else places[part], rows[part]), rows)

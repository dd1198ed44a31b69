"""Joins the rows that several workers submit at about the same time. A job costs far more than a row does."""

from collections.abc import Hashable, Iterator
from itertools import accumulate, chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.jobs import Job
from qlstm.sessions.messages import Outcome, Rows
from qlstm.sessions.row_job import Submission

_MOST_BYTES = 1 << 20  # Of one submission. Copying more would cost more than it saves.
_COLUMNS = ("operations", "positions", "lengths", "values", "handles", "tokens", "faults", "fingerprints")


def merged(jobs: list[Job | Submission]) -> list[Job | Submission]:
    """Each session's jobs keep their order."""
    if len(jobs) < 2:
        return jobs
    groups: list[list[Any]] = []
    latest: dict[Hashable, tuple[Hashable, list[Submission], int]] = {}  # By model and owner: a kind, and its rows
    for job in jobs:
        if not isinstance(job, Submission) or job.rows.packed or job.rows.values.nbytes > _MOST_BYTES:
            latest.clear()
            groups.append([job])
            continue
        rows, count = job.rows, len(job.widths)
        kind = (rows.values.dtype, *(getattr(rows, name) is None for name in _COLUMNS))
        last_kind, group, total = latest.get((job.model, rows.owner), (None, [], 0))
        if kind != last_kind or total + count > job.model.max_rows:
            groups.append(group := [])
            total = 0
        group.append(job)
        latest[job.model, rows.owner] = kind, group, total + count
    return [group[0] if len(group) == 1 else _joined(group) for group in groups]


def shares_of(submission: Submission, outcome: Outcome) -> Iterator[tuple[Submission, Outcome]]:
    """What an outcome means for the submissions as they came."""
    if not submission.parts:
        yield submission, outcome
        return
    firsts = [0, *accumulate(len(part.widths) for part in submission.parts)]
    places = outcome.rows.searchsorted(firsts).tolist()
    for part, first, start, stop in zip(submission.parts, firsts, places, places[1:], strict=False):
        if start < stop:
            share = outcome.part(slice(start, stop))
            yield part, Outcome._make([share.rows - first, *share[1:]])


def _joined(parts: list[Submission]) -> Submission:
    first, all_rows = parts[0], [part.rows for part in parts]
    columns: dict[str, Any] = {
        name: np.concatenate([getattr(rows, name) for rows in all_rows])
        for name in _COLUMNS
        if getattr(first.rows, name) is not None
    }
    if first.rows.ids is not None:
        columns["ids"] = list(chain.from_iterable(rows.ids or () for rows in all_rows))
    rows, widths = Rows(first.rows.model, first.rows.owner, **columns), np.concatenate([part.widths for part in parts])
    return Submission(first.model, rows, widths, _allocate, parts)


def _allocate(size: int) -> NDArray[np.uint8]:
    return np.empty(size, np.uint8)

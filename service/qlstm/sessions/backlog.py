"""A stream that is behind catches up by running several of its frames as one row, whose outcome is cut up again.

One at a time, it would fall behind for good as soon as a frame's way to the device and back took longer than the frame.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from qlstm.sessions.messages import UNNUMBERED, Integers, Operation, Outcome, Rows, Status
from qlstm.sessions.scheduler import SHORT_STEPS

_STEP, _SEQUENCE, _CHUNK = Operation.STEP.value, Operation.SEQUENCE.value, Operation.CHUNK.value


def joinable(frames: Iterable[tuple[int, int, int]], step_size: int) -> int:
    """How many of a session's next frames, each an operation, a position and a length, should run as one.

    A frame that goes on from them must remain, since a client may repeat a session's last request. The number is a
    power of two, because each length of row costs the engine a job and a batch.
    """
    count = total = 0
    expected: tuple[bool, int] | None = None
    for operation, position, length in frames:
        is_chunk = operation == _CHUNK
        if operation not in (_STEP, _SEQUENCE, _CHUNK) or total > SHORT_STEPS * step_size:
            break
        if expected is not None and expected != (is_chunk, position):
            break
        advance = 0 if position == UNNUMBERED else length if is_chunk else length // step_size
        count, total, expected = count + 1, total + length, (is_chunk, position + advance)
    return 1 << max(count - 1, 1).bit_length() - 1


def joined(rows: Rows, firsts: Integers) -> Rows:
    """Each row of the result is one of `firsts`, with those up to the next."""
    assert rows.handles is not None
    lengths, operations = np.add.reduceat(rows.lengths, firsts), rows.operations[firsts]
    operations[(operations == _STEP) & (lengths != rows.lengths[firsts])] = _SEQUENCE
    positions, handles = rows.positions[firsts], rows.handles[firsts]
    return replace(rows, operations=operations, positions=positions, lengths=lengths, handles=handles)


def separated(outcome: Outcome, rows: Rows, firsts: Integers) -> Outcome:
    """What the outcome of some `joined` rows means for `rows`."""
    sizes = np.diff(firsts, append=len(rows.lengths))[outcome.rows]
    source = np.repeat(np.arange(len(sizes)), sizes)
    first = firsts[outcome.rows][source]
    numbers = first + np.arange(len(source)) - (sizes.cumsum() - sizes)[source]
    status, end, ends = outcome.status[source], outcome.offset[source], rows.lengths.cumsum()
    offset = end - (ends[first + sizes[source] - 1] - ends[numbers]) * (status <= Status.REPEATED)
    later_steps = end // rows.model.model.input.size - offset // rows.model.model.input.size
    stops = outcome.counts[source] - later_steps
    starts = np.where(numbers == first, 0, np.roll(stops, 1))
    counts = stops - starts
    places = starts[:, None] + np.arange(counts.max(initial=0))
    taken, beyond = (source[:, None], np.minimum(places, outcome.output.shape[1] - 1)), places >= stops[:, None]
    output = outcome.output[taken]
    output[beyond] = 0
    clipped = None if outcome.clipped is None else np.where(beyond, 0, outcome.clipped[taken])
    step, durable_step = outcome.step[source] - later_steps, outcome.durable_step[source]
    token = outcome.token[source]
    return Outcome(
        numbers, status, step, offset, np.minimum(durable_step, step), counts, token, output, clipped, outcome.error
    )

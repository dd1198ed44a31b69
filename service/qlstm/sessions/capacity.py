"""Decides whether new streams fit, so that those already admitted stay on time.

How busy the server is says little: batches grow with the load, so it is nearly as busy at a tenth of its capacity. What
counts is what streams ask for, times what that costs in large batches. A stream asks for real time at most, since one
that sends faster can wait. Delays correct that estimate, and stand for what it leaves out, such as a slow disk.
"""

import math
import operator
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import Overloaded
from qlstm.sessions.messages import Outcome
from qlstm.sessions.table import SessionTable, Slots

OWN_LOOP = -1  # In place of a worker's number: the engine's loop serves the sockets itself.
FULL = 0.8  # Of any resource. The rest absorbs bursts, checkpoints and resumes.
RESERVE_SECONDS = 10.0  # For which a new audio stream counts as real time though it is silent
SURVEY_SECONDS = 0.5
CALL_RATE = 50.0  # Frames a second of a stream on its own socket, and steps a second of a model with no sample rate
ALWAYS_ADMITTED = 16  # So few streams are no crowd, however slow the model is.
LATE_SECONDS = 1 / CALL_RATE  # A stream's next frame has then come, and must wait.
SATURATED = 0.85  # Of a core. Frames then wait in the worker, where no delay of theirs is measured.
LATE_CHECKPOINT_SECONDS = 3.0
# Past these, it is not the streams that make the server late. A GPU is so fast that the engine's loop fills up first.
_MOST_SLOWDOWN_ON_CPU, _MOST_SLOWDOWN_ON_GPU = 4.0, 16.0
_CPU_SLOWDOWN = 1.5  # of work that was timed alone, once it shares the cores and their caches
_RECOVERY = 0.9  # What is left of the slowdown after a second on time
_LOOP_SILENCE_SECONDS = 5.0  # After which a worker is taken to be gone
# What the engine and the store get through in the time of a worker's frame, which stands for the machine's speed.
# These are from profiles of a server with a GPU, near its capacity.
_FRAMES_PER_FRAME, _STEPS_PER_FRAME = 13, 130
_OUTPUT_BYTES_PER_FRAME, _COPIED_BYTES_PER_FRAME = 160_000, 48_000
_STORED_BYTES_PER_FRAME = 4_800


class Demand(NamedTuple):
    """Each second"""

    device_seconds: float = 0.0
    frames: float = 0.0
    engine_work: float = 0.0  # In units of the time that a worker takes for a frame
    store_work: float = 0.0  # Likewise

    def plus(self, other: "Demand") -> "Demand":
        return Demand(*map(operator.add, self, other))


class _Loop(NamedTuple):
    busy: float
    lag: float
    heard_at: float


class Capacity:
    """`frame_seconds` times a frame anew. `shared_cores` is the number of cores if the device is the CPU, which the
    workers need too. With `max_streams`, that number alone decides.
    """

    def __init__(
        self,
        table: SessionTable,
        models: Callable[[], Iterable[ServedModel]],
        frame_seconds: Callable[[], float],
        count_refused: Callable[[int], None] = lambda streams: None,
        shared_cores: int | None = None,
        max_streams: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._table, self._models, self._clock = table, models, clock
        self._shared_cores, self._max_streams, self._count_refused = shared_cores, max_streams, count_refused
        self._time_frame, self._frame_seconds = frame_seconds, frame_seconds()
        self._worker_seconds = math.inf  # What a busy worker has lately taken for a frame
        self._most_slowdown = _MOST_SLOWDOWN_ON_CPU if shared_cores else _MOST_SLOWDOWN_ON_GPU
        self._step = np.zeros(table.size, np.int64)  # At the last survey
        self._pace = np.zeros(table.size)  # Before the last survey, as a share of real time
        self._reserved_until = np.zeros(table.size)
        self._has_socket = np.zeros(table.size, bool)  # To itself
        self._loops: dict[int, _Loop] = {}
        self._surveyed_at = clock()
        self._shown = self._reserved = Demand()
        self._counted = 0  # The streams in those sums
        self._slowdown = 1.0
        self._late_rows = self._rows = 0
        self.checkpoint_age = 0.0

    @property
    def used(self) -> dict[str, float]:
        """The share of each resource that admitted streams ask for. At 1, new ones are refused."""
        shares = self._shares(self._shown.plus(self._reserved))
        return {name: share * self._slowdown / FULL for name, share in shares.items()}

    def note_loop(self, worker: int, busy: float, lag: float) -> None:
        now = self._clock()
        alive = {number: loop for number, loop in self._loops.items() if now - loop.heard_at < _LOOP_SILENCE_SECONDS}
        self._loops = alive | {worker: _Loop(busy, lag, now)}

    def note_answers(self, rows: int, seconds: float) -> None:
        """Rows of streams took this long to answer."""
        self._rows += rows
        # Their way from another process and back, behind other rounds, takes about as long again.
        self._late_rows += rows * (seconds * (1 if OWN_LOOP in self._loops else 2) > LATE_SECONDS)

    def timed(self, deliver: Callable[[Outcome], None]) -> Callable[[Outcome], None]:
        """For the rows of streams that are submitted now."""
        submitted_at = self._clock()

        def note_and_deliver(outcome: Outcome) -> None:
            self.note_answers(len(outcome.rows), self._clock() - submitted_at)
            deliver(outcome)

        return note_and_deliver

    def admit(self, model: ServedModel, slots: Slots, new: Slots, already_held: int) -> None:
        """A connection that has `already_held` sessions opens `slots`. Raises Overloaded unless the `new` ones fit."""
        self.survey()
        has_socket = len(slots) == 1 and not already_held
        asked = Demand()
        if model.model.sample_rate:
            asked = _demand(model, len(new), len(new) * has_socket)
        if len(new):
            self._check(model, len(new), asked, already_held)
        self._reserved = self._reserved.plus(asked)
        self._counted += len(new)
        joining = slots[self._table.held[slots] == 0]
        self._has_socket[joining], self._pace[joining] = has_socket, 0
        self._reserved_until[joining] = self._clock() + RESERVE_SECONDS
        self._step[joining], self._step[new] = self._table.step[joining], 0

    def survey(self) -> None:
        """Adds up what the streams have asked for since the last time, unless that was just now."""
        now, table = self._clock(), self._table
        if (seconds := now - self._surveyed_at) < SURVEY_SECONDS:
            return
        is_late = (
            self._late_rows > self._rows / 2
            or any(loop.lag > LATE_SECONDS for loop in self._loops.values())
            # The engine's own loop is nearly as busy with small batches as with large ones.
            or any(loop.busy > SATURATED for worker, loop in self._loops.items() if worker != OWN_LOOP)
            or self.checkpoint_age > LATE_CHECKPOINT_SECONDS
        )
        self._late_rows = self._rows = 0
        for model, slots in self._streams():
            pace = np.clip((table.step[slots] - self._step[slots]) / (seconds * _real_time(model)), 0, 1)
            if is_late and model.model.sample_rate:  # Their pace is then the server's, and not what they ask for.
                pace = np.ceil(np.maximum(pace, self._pace[slots]))
            # One that has begun may have done so just now, so its pace is believed from the next survey on.
            self._reserved_until[slots[(pace > 0) & (self._pace[slots] > 0)]] = 0
            self._pace[slots], self._step[slots] = pace, table.step[slots]
        self._surveyed_at = now
        self._add_up()
        self._learn(seconds, is_late)

    def _streams(self) -> list[tuple[ServedModel, Slots]]:
        held = np.flatnonzero(self._table.held)
        return [(model, held[self._table.runs(held, model)]) for model in self._models()]

    def _add_up(self) -> None:
        shown, reserved, self._counted = Demand(), Demand(), 0
        for model, slots in self._streams():
            pace, has_socket, opening = self._pace[slots], self._has_socket[slots], self._table.opening(model)
            rest = (1 - pace) * (self._reserved_until[slots] > self._clock())
            shown = shown.plus(_demand(model, pace.sum(), pace[has_socket].sum()))
            if model.model.sample_rate:
                reserved = reserved.plus(_demand(model, rest.sum() + opening, rest[has_socket].sum()))
            self._counted += len(slots) + opening
        self._shown, self._reserved = shown, reserved

    def _learn(self, seconds: float, is_late: bool) -> None:
        loops, frames, self._frame_seconds = self._loops.values(), self._shown.frames, self._time_frame()
        if frames and not is_late and (busy := sum(loop.busy for loop in loops)) > len(loops) / 2:
            self._worker_seconds = busy / frames
        share = max(self._shares(self._shown).values())
        if share * self._most_slowdown < FULL:
            self._slowdown = 1.0
        elif is_late:
            self._slowdown = max(self._slowdown, min(1 / share, self._most_slowdown))
        else:
            self._slowdown = max(1.0, self._slowdown * _RECOVERY**seconds)

    def _shares(self, demand: Demand) -> dict[str, float]:
        engine, store = demand.engine_work * self._frame_seconds, demand.store_work * self._frame_seconds
        by_timing = demand.frames * self._frame_seconds + (engine if OWN_LOOP in self._loops else 0)
        loop_seconds = min(by_timing, demand.frames * self._worker_seconds) if demand.frames else by_timing
        device, workers = demand.device_seconds, loop_seconds / max(len(self._loops), 1)
        if self._shared_cores:  # A batch needs every core, so it takes turns with all the rest.
            device = _CPU_SLOWDOWN * (device + max(workers, loop_seconds / self._shared_cores) + store)
        return {"device": device, "engine": engine, "store": store, "workers": workers}

    def _overloaded(self, asked: Demand, is_alone: bool) -> str | None:
        shares = self._shares(self._shown if is_alone else self._shown.plus(self._reserved).plus(asked))
        return next((name for name, share in shares.items() if share * self._slowdown > FULL), None)

    def _check(self, model: ServedModel, count: int, asked: Demand, already_held: int) -> None:
        held = int(np.count_nonzero(self._table.held))
        streams = held + sum(map(self._table.opening, self._models())) + count
        if self._max_streams is not None:
            if streams <= self._max_streams:
                return
            cause = f"it admits {self._max_streams} streams at once (--max-streams)"
        else:
            # A client that has the server to itself may be running through recordings, and can delay nobody else.
            is_alone = streams - count == already_held
            if streams <= ALWAYS_ADMITTED or not self._overloaded(asked, is_alone):
                return
            if streams - count < self._counted:  # Some have ended since.
                self._add_up()
            if not (resource := self._overloaded(asked, is_alone)):
                return
            cause = f"more streams would overload its {resource}, and make those that it has late"
        self._count_refused(count)
        message = f"the server has no capacity for {count} more of {model.name!r}: {cause}"
        raise Overloaded(f"{message}; try again later, or on another replica", code="at_capacity")


def _real_time(model: ServedModel) -> float:
    """In steps a second."""
    rate = model.model.sample_rate
    return rate / math.prod(model.model.inputs[0].shape) if rate else CALL_RATE


def _demand(model: ServedModel, streams: float, sockets: float) -> Demand:
    cost = model.step_seconds if math.isfinite(model.step_seconds) else 0.0
    described, steps, frames = model.model, _real_time(model), sockets * CALL_RATE
    saved = streams * described.state_bytes  # One checkpoint a second
    engine = (
        frames / _FRAMES_PER_FRAME
        + streams * steps * (1 / _STEPS_PER_FRAME + described.output.nbytes / _OUTPUT_BYTES_PER_FRAME)
        + saved / _COPIED_BYTES_PER_FRAME
    )
    return Demand(float(streams * steps * cost), float(frames), float(engine), float(saved / _STORED_BYTES_PER_FRAME))

"""A call's sessions of one model, and the lane that takes the audio of many calls to the engine at once."""

from typing import Any, Protocol, TypeVar

import numpy as np

from qlstm.api.audio.formats import Converter, encoding
from qlstm.api.engine_client import EngineClient
from qlstm.api.outbox import Lane
from qlstm.errors import QlstmError
from qlstm.model.clipping import clips_input, count_clipped_input
from qlstm.model.turns import Event
from qlstm.sessions.errors import Unavailable, not_finite
from qlstm.sessions.inputs import cut_rows, encode_rows, is_ready
from qlstm.sessions.messages import UNNUMBERED, Integers, ModelView, Operation, Outcome, Rows, Status

_CHUNK = Operation.CHUNK.value

S = TypeVar("S", bound="Stage")


class Caller(Protocol):
    def on_progress(self) -> None:
        """There may be more to `take`, or room for more input."""

    def on_event(self, event: Event) -> None: ...

    def fail(self, error: QlstmError) -> None: ...


class StagedCall(Protocol):
    """What a stage needs of its call."""

    caller: Caller | None
    channels: int
    clipped: int

    def on_heard(self, events: list[Event]) -> None: ...

    def fail(self, error: QlstmError) -> None: ...


class AudioLane(Lane[tuple[S, int]]):
    """A ticket is a stage and a channel. Rows come without values, which are read from the tracks when they leave."""

    def __init__(
        self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any], form: str, rate: int
    ) -> None:
        super().__init__(engine, model, owner, dtype)
        self.model_rate, self.step = model.model.sample_rate or 0, model.model.input.size
        self.to_model = Converter(encoding(form), rate, self.model_rate)

    def prepare(self, rows: Rows, tickets: list[tuple[S, int]]) -> Rows:
        columns, model = rows.columns, self.model.model
        values = self.to_model.read([stage.tracks[channel] for stage, channel in tickets], columns.length.tolist())
        if clips_input(model, values):
            by_row = cut_rows(values, columns.length.cumsum() - columns.length, columns.length)
            self._count_clipped(count_clipped_input(model, by_row), tickets)
        if not is_ready(model, values):
            values = encode_rows(values, model, columns)
        return rows._replace(values=values, is_call=True, output_dtype=self.dtype.name if model.gives_audio else None)

    def steps_of(self, outcome: Outcome, tickets: list[tuple[S, int]]) -> list[int]:
        """Each row's. It ends the calls whose rows were refused."""
        results = outcome.results
        if outcome.clipped is not None:
            self._count_clipped(outcome.clipped.sum(axis=1), tickets)
        for row in np.flatnonzero(results.status).tolist():
            gone = Unavailable("the server has lost this call's state")
            tickets[row][0].call.fail(
                outcome.error or (not_finite() if results.status[row] == Status.NOT_FINITE else gone)
            )
        steps: list[int] = results.steps.tolist()
        return steps

    def send_replies(self, tickets: list[tuple[S, int]]) -> None:
        for stage, _ in tickets:
            if (caller := stage.call.caller) is not None:
                caller.on_progress()

    def _count_clipped(self, counts: Integers, tickets: list[tuple[S, int]]) -> None:
        self.engine.clipped.labels(self.model.name).inc(int(counts.sum()))
        for (stage, _), count in zip(tickets, counts.tolist(), strict=True):
            stage.call.clipped += count


class Stage:
    """A call's sessions of one model, with the audio that waits for them. Each has one row in the engine at a time."""

    __slots__ = ("_buffered", "away", "call", "handles", "lane", "tracks")

    def __init__(self, call: StagedCall, lane: AudioLane[Any]) -> None:
        self.call, self.lane = call, lane
        self.tracks = [lane.to_model.new_track() for _ in range(call.channels)]
        self.handles: list[int] = []
        self.away = self._buffered = 0

    def is_behind(self, steps: int) -> bool:
        return self.lane.to_model.available(self.tracks[0]) > steps * self.lane.step

    def advance(self, most_steps: int, unit: int) -> None:
        """Sends a multiple of `unit` samples, if they complete a step."""
        lane = self.lane
        count = min(lane.to_model.available(self.tracks[0]), most_steps * lane.step - self._buffered)
        count -= count % unit
        if self._buffered + count >= lane.step:
            self._buffered, self.away = (self._buffered + count) % lane.step, len(self.handles)
            for channel, handle in enumerate(self.handles):
                lane.add((self, channel), (_CHUNK, UNNUMBERED, count, handle, 1), b"")

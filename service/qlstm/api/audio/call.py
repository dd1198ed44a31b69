"""A call's audio on its way through its models. It knows no socket, so a file takes the same way.

    caller's format -> model's rate -> filter -+-> caller's format, mixed with the input by `strength`
                                               +-> detector's rate -> detector -> turns

Each channel has a session of each model. The lanes convert for all calls of one format at once.
"""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from qlstm.api.audio.formats import Converter, encoding
from qlstm.api.audio.query import AudioQuery
from qlstm.api.engine_client import EngineClient
from qlstm.api.outbox import Lane
from qlstm.api.service import Service
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model.model import MAX_SAMPLE
from qlstm.model.turns import Event, Turns
from qlstm.sessions.errors import Unavailable, not_finite
from qlstm.sessions.inputs import as_type, encode_rows, is_ready
from qlstm.sessions.messages import SHORT_STEPS, UNNUMBERED, ModelView, Operation, Outcome, Rows, Status

_CHUNK = Operation.CHUNK.value
_BACKLOG_SECONDS = 0.32
_LOOKAHEAD_SECONDS = 0.01  # More than a Converter needs

_Ticket = tuple["_Stage", int]  # With the channel


class Caller(Protocol):
    def on_progress(self) -> None:
        """There may be more to `take`, or room for more input."""

    def on_event(self, event: Event) -> None: ...

    def fail(self, error: QlstmError) -> None: ...


class _AudioLane(Lane[_Ticket]):
    """Its rows come without values, which it reads from their tracks when they leave."""

    def __init__(
        self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any], form: str, rate: int
    ) -> None:
        super().__init__(engine, model, owner, dtype)
        self.model_rate, self.step = model.model.sample_rate or 0, model.model.input.size
        self.to_model = Converter(encoding(form), rate, self.model_rate)

    def prepare(self, rows: Rows, tickets: list[_Ticket]) -> Rows:
        columns, model = rows.columns, self.model.model
        values = self.to_model.read([stage.tracks[channel] for stage, channel in tickets], columns.length.tolist())
        if not is_ready(model, values):
            values = encode_rows(values, model, columns)
        return rows._replace(values=values, is_call=True, output_dtype=self.dtype.name if model.gives_audio else None)

    def steps_of(self, outcome: Outcome, tickets: list[_Ticket]) -> list[int]:
        """Each row's. It ends the calls whose rows were refused."""
        results = outcome.results
        for row in np.flatnonzero(results.status).tolist():
            gone = Unavailable("the server has lost this call's state")
            tickets[row][0].call.fail(
                outcome.error or (not_finite() if results.status[row] == Status.NOT_FINITE else gone)
            )
        steps: list[int] = results.steps.tolist()
        return steps

    def send_replies(self, tickets: list[_Ticket]) -> None:
        for stage, _ in tickets:
            if (caller := stage.call.caller) is not None:
                caller.on_progress()


class _FilterLane(_AudioLane):
    def __init__(
        self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any], form: str, rate: int
    ) -> None:
        super().__init__(engine, model, owner, dtype, form, rate)
        self.samples_form = "float32" if form == "float32" else "pcm"
        self.to_caller = Converter(encoding(self.samples_form), self.model_rate, rate)

    def answer(self, outcome: Outcome, tickets: list[_Ticket]) -> None:
        steps, output, calls = self.steps_of(outcome, tickets), outcome.output, []
        if not output.size:
            return
        data = np.ascontiguousarray(as_type(self.model.model.decode(output, True), self.dtype)).data.cast("B")
        row_bytes, step_bytes = len(data) // len(tickets), self.step * self.dtype.itemsize
        for (stage, channel), start, count in zip(tickets, range(0, len(data), row_bytes), steps, strict=True):
            if (call := stage.call).caller is not None:
                call.add_filtered(channel, data[start : start + count * step_bytes])
                stage.away -= 1
                if not stage.away:
                    calls.append(call)
        self._convert_back(calls)
        for call in calls:
            call.advance()

    def _convert_back(self, calls: list["Call"]) -> None:
        available, tracks, counts, ready = self.to_caller.available, [], [], []
        for call in calls:
            if (count := available(call.filtered[0])) > 0:
                tracks += call.filtered
                counts += [count] * call.channels
                ready.append((call, count * call.channels))
        if not ready:
            return
        samples, form, start = self.to_caller.read(tracks, counts), self.to_model.source, 0
        for call, count in ready:
            if call.channels > 1 or call.strength < 1:
                call.mix(samples[start : start + count])
            start += count
        data, start = memoryview(form.encode(samples)), 0
        for call, count in ready:
            size = count * form.width
            call.output += data[start : start + size]
            del call.unfiltered[:size]
            start += size


class _DetectorLane(_AudioLane):
    def answer(self, outcome: Outcome, tickets: list[_Ticket]) -> None:
        steps = self.steps_of(outcome, tickets)
        values = self.model.model.decode(outcome.output, True).reshape(outcome.output.shape[:2]).tolist()
        for (stage, _), count, probabilities in zip(tickets, steps, values, strict=True):
            if stage.call.caller is not None:
                stage.away -= 1
                stage.call.add_probabilities(probabilities[:count], is_last=not stage.away)


class _Stage:
    """A call's sessions of one model, with the audio that waits for them. Each has one row in the engine at a time."""

    __slots__ = ("_buffered", "away", "call", "handles", "lane", "tracks")

    def __init__(self, call: "Call", lane: _AudioLane) -> None:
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


class Call:
    """After `open`, `feed` it bytes and `take` as many. Whatever happens, `close` it."""

    def __init__(self, service: Service, owner: str, query: AudioQuery, caller: Caller) -> None:
        assert query.sample_rate is not None
        self._service, self._owner, self._query = service, owner, query
        self.caller: Caller | None = caller  # Until it is closed
        self.rate, self.channels, self.strength = query.sample_rate, query.channels, query.strength
        self._form = encoding(query.encoding)
        self.frame_bytes = self.channels * self._form.width  # A sample of each channel
        self.number = self.delay = self.window = self.sessions = 0
        self.most_steps = SHORT_STEPS  # In one row
        self._filter: _Stage | None = None
        self._detector: _Stage | None = None
        self._stages: list[_Stage] = []  # Those of the two that it has
        self._fed, self._partial = 0, b""  # All bytes so far, and those of an unfinished sample
        self.output, self.unfiltered = bytearray(), bytearray()  # In the caller's format
        self._judged = 0.0  # Without a filter: the bytes that have been heard and not yet taken
        self._last_window, self._duration = math.inf, 0.0
        self._loudest: list[float] | None = None

    async def open(self, *, is_live: bool) -> None:
        query, service, form, rate = self._query, self._service, str(self._query.encoding), self.rate
        if query.filter is not None:
            model = await _find(service.engine, query.filter, gives_audio=True)
            lane = service.outbox.lane(_FilterLane, model, self._owner, self._form.samples, form, rate)
            self._filter, self.filtered = _Stage(self, lane), [lane.to_caller.new_track() for _ in range(self.channels)]
            self._lead_in = [
                model.model.lag * lane.dtype.itemsize
            ] * self.channels  # Output from before the first sample
            # A reply is ready even if its message ends within a sample, just before a step is complete.
            held = model.model.lag + lane.step - 1 + lane.to_caller.reach
            self.delay = lane.to_model.reach + -(-held * rate // lane.model_rate) + 1
            self.output += self._form.silence * (self.delay * self.channels)
            form, rate = lane.samples_form, lane.model_rate
        if query.detect is not None:
            model = await _find(service.engine, query.detect, gives_audio=False)
            hearing = service.outbox.lane(_DetectorLane, model, self._owner, self._form.samples, form, rate)
            self._detector, self._window = _Stage(self, hearing), hearing.step / hearing.model_rate
            self._turns = Turns(self._window, query.threshold, query.min_speech, query.min_silence, query.probabilities)
            self.window = self.delay + math.ceil((self._window + hearing.to_model.reach / rate) * self.rate - 1e-9)
            self._judged = (self._window + _LOOKAHEAD_SECONDS) * self.rate * self.frame_bytes + self.frame_bytes
        self._stages = stages = [stage for stage in (self._filter, self._detector) if stage is not None]
        self.sessions = len(stages) * self.channels
        longest_step = max(stage.lane.step / stage.lane.model_rate for stage in stages)
        self._most_waiting = max(_BACKLOG_SECONDS, 2 * longest_step) * self.rate * self._form.width
        models = [stage.lane.model.id for stage in stages]
        self.number, opening = service.engine.open_call(self, models, self._owner, self.channels, is_live)
        for stage, handles in zip(stages, await opening, strict=True):
            stage.handles = handles

    def close(self) -> None:
        if self.number and self.caller is not None:
            self._service.engine.end_call(self.number)
        # Its stages refer back to it, and the cycles would keep its audio until a garbage collection.
        self.caller = self._filter = self._detector = None
        self._stages.clear()

    def fail(self, error: QlstmError) -> None:
        if self.caller is not None:
            self.caller.fail(error)

    @property
    def has_room(self) -> bool:
        return len(self._stages[0].tracks[0].data) < self._most_waiting

    @property
    def has_heard_all(self) -> bool:
        """After `end`."""
        return self._detector is None or self._turns.windows >= self._last_window

    def feed(self, data: bytes | memoryview) -> None:
        """Bad samples raise InvalidInput."""
        self._fed += len(data)
        if self._partial or len(data) % self.frame_bytes:
            data, whole = self._partial + data, (len(self._partial) + len(data)) // self.frame_bytes * self.frame_bytes
            data, self._partial = data[:whole], data[whole:]
        if self._form.width == 4 and data and not np.abs(np.frombuffer(data, np.float32)).max() <= MAX_SAMPLE:
            message = f"the audio holds NaN or a sample beyond ±{MAX_SAMPLE}; expected float32 samples from -1 to 1"
            raise InvalidInput(message, code="out_of_range")
        tracks = self._stages[0].tracks
        if self.channels == 1:
            tracks[0].data += data
        else:
            by_channel = np.frombuffer(data, f"u{self._form.width}").reshape(-1, self.channels).T
            for track, samples in zip(tracks, by_channel, strict=True):
                track.data += samples.tobytes()
        if self._filter is not None:
            self.unfiltered += data
        self.advance()

    def take(self, size: int) -> bytearray | None:
        """The reply to the next `size` bytes that were fed, once it is ready. It is empty without a filter."""
        if self._filter is None:
            if self._judged < size:
                return None
            self._judged -= size
            return bytearray()
        if len(self.output) < size:
            return None
        reply = self.output[:size]
        del self.output[:size]
        return reply

    def end(self) -> int:
        """Feeds silence until all is out, and gives the number of bytes that remain to be taken beyond those fed."""
        missing, self._duration = -len(self._partial) % self.frame_bytes, self._fed // self.frame_bytes / self.rate
        samples = self.delay
        if self._detector is not None:
            self._last_window = math.ceil(self._duration / self._window - 1e-9)
            samples += math.ceil((self._window + _LOOKAHEAD_SECONDS) * self.rate)
        self._partial = b""
        self.feed(self._form.silence * ((samples + 1) * self.channels))
        if self._detector is not None and self.has_heard_all:
            self._turns.finish(self._duration)
            self._tell_turns()
        return 0 if self._filter is None else missing + self.delay * self.frame_bytes

    def advance(self) -> None:
        filtering, detecting = self._filter, self._detector
        if detecting is not None:
            if not detecting.away:
                detecting.advance(self.most_steps, detecting.lane.step)
            # The filter waits for a detector that is behind, or its output would pile up.
            if detecting.away and detecting.is_behind(self.most_steps):
                return
        if filtering is not None and not filtering.away:
            filtering.advance(self.most_steps, 1)

    # What the lanes call

    def add_filtered(self, channel: int, data: memoryview) -> None:
        if early := self._lead_in[channel]:
            self._lead_in[channel], data = max(early - len(data), 0), data[early:]
        self.filtered[channel].data += data
        if self._detector is not None:
            self._detector.tracks[channel].data += data

    def mix(self, samples: NDArray[Any]) -> None:
        """Interleaves the channels' filtered samples in place, and mixes the input in."""
        mixed = samples.reshape(self.channels, -1).T.flatten()
        if self.strength < 1:
            unfiltered = self._form.decode(self.unfiltered[: len(samples) * self._form.width])
            mixed = mixed * np.float32(self.strength) + unfiltered * np.float32(1 - self.strength)
        samples[:] = mixed if samples.dtype == np.float32 else np.rint(mixed)

    def add_probabilities(self, probabilities: list[float], *, is_last: bool) -> None:
        """One channel's. Speech on any channel counts, so channels that would cancel in a mix are heard."""
        if self._loudest is not None:
            probabilities = list(map(max, self._loudest, probabilities))
        self._loudest = None if is_last else probabilities
        if not is_last:
            return
        turns = self._turns
        for probability in probabilities:
            if turns.windows < self._last_window:
                turns.add(probability)
                if turns.windows == self._last_window:
                    turns.finish(self._duration)
        self._judged += len(probabilities) * self._window * self.rate * self.frame_bytes
        if turns.events:
            self._tell_turns()
        self.advance()

    def _tell_turns(self) -> None:
        events, self._turns.events = self._turns.events, []
        for event in events:
            if self.caller is not None:
                self.caller.on_event(event)


async def _find(engine: EngineClient, name: str, *, gives_audio: bool) -> ModelView:
    view = engine.current.get(name) or await engine.find_model(name)
    model = view.model
    takes_audio = model.sample_rate and len(model.inputs) == len(model.outputs) == 1
    if gives_audio and not (takes_audio and model.gives_audio and model.output.size == model.input.size):
        message = (
            f"filter is {name!r}, which does not turn one channel of audio into another; expected a model such as dtln"
        )
    elif not gives_audio and not (takes_audio and not model.gives_audio and model.output.size == 1):
        message = (
            f"detect is {name!r}, which gives no single probability for audio; expected a model such as silero-vad"
        )
    else:
        return view
    raise InvalidInput(message, code="wrong_model")

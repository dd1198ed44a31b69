"""A call's audio on its way through its models. It knows no socket, so a file takes the same way.

    caller's format -> model's rate -> filter -+-> caller's format, mixed with the input by `strength`
                                               +-> detector's rate -> detector -> turns
                                               +-> recogniser's rate -> recogniser -> text

Each channel has a session of each model. The lanes convert for all calls of one format at once.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.api.audio.formats import Converter, encoding
from qlstm.api.audio.listeners import Detector, Listener, ListenerLane, Recogniser
from qlstm.api.audio.query import AudioQuery
from qlstm.api.audio.stages import AudioLane, Caller, Stage
from qlstm.api.engine_client import EngineClient
from qlstm.api.service import Service
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model.model import MAX_SAMPLE, Model
from qlstm.model.turns import Event
from qlstm.sessions.inputs import as_type
from qlstm.sessions.messages import SHORT_STEPS, ModelView, Outcome

_BACKLOG_SECONDS = 0.32
_LOOKAHEAD_SECONDS = 0.01  # More than a Converter needs
_WRONG_MODEL = {
    "filter": "does not turn one channel of audio into another; expected a model such as dtln",
    "detect": "gives no single probability for audio; expected a model such as silero-vad",
    "transcribe": "does not turn one channel of audio into text; expected a speech recogniser",
}


class _Filter(Stage):
    __slots__ = ()
    call: "Call"


class _FilterLane(AudioLane[_Filter]):
    def __init__(
        self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any], form: str, rate: int
    ) -> None:
        super().__init__(engine, model, owner, dtype, form, rate)
        self.samples_form = "float32" if form == "float32" else "pcm"
        self.to_caller = Converter(encoding(self.samples_form), self.model_rate, rate)

    def answer(self, outcome: Outcome, tickets: list[tuple[_Filter, int]]) -> None:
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


class Call:
    """After `open`, `feed` it bytes and `take` as many. Whatever happens, `close` it."""

    def __init__(self, service: Service, owner: str, query: AudioQuery, caller: Caller) -> None:
        assert query.sample_rate is not None
        self._service, self._owner, self._query = service, owner, query
        self.caller: Caller | None = caller  # Until it is closed
        self.rate, self.channels, self.strength = query.sample_rate, query.channels, query.strength
        self._form = encoding(query.encoding)
        self.frame_bytes = self.channels * self._form.width  # A sample of each channel
        self.number = self.delay = self.window = self.sessions = self.clipped = 0
        self.most_steps = SHORT_STEPS  # In one row
        self.period = 0.0  # Without a filter: the seconds of its longest step
        self._filter: _Filter | None = None
        self._listeners: list[Listener] = []
        self._inlets: list[Stage] = []  # The stages that take the caller's own audio
        self._fed, self._partial = 0, b""  # All bytes so far, and those of an unfinished sample
        self.output, self.unfiltered = bytearray(), bytearray()  # In the caller's format
        # Without a filter: the bytes that have been taken, and the fewest that complete a step that is not yet heard
        self._taken = self._unheard = 0

    async def open(self, *, is_live: bool) -> None:
        query, service, form, rate = self._query, self._service, str(self._query.encoding), self.rate
        if query.filter is not None:
            model = await _find(service.engine, query.filter, "filter")
            lane = service.outbox.lane(_FilterLane, model, self._owner, self._form.samples, form, rate)
            self._filter, self.filtered = (
                _Filter(self, lane),
                [lane.to_caller.new_track() for _ in range(self.channels)],
            )
            self._lead_in = [
                model.model.lag * lane.dtype.itemsize
            ] * self.channels  # Output from before the first sample
            # A reply is ready even if its message ends within a sample, just before a step is complete.
            held = model.model.lag + lane.step - 1 + lane.to_caller.reach
            self.delay = lane.to_model.reach + -(-held * rate // lane.model_rate) + 1
            self.output += self._form.silence * (self.delay * self.channels)
            form, rate = lane.samples_form, lane.model_rate
        if query.detect is not None:
            model = await _find(service.engine, query.detect, "detect")
            hearing = service.outbox.lane(ListenerLane, model, self._owner, self._form.samples, form, rate)
            self._listeners.append(detector := Detector(self, hearing, query))
            seconds = detector.step_seconds + hearing.to_model.reach / rate
            self.window = self.delay + math.ceil(seconds * self.rate - 1e-9)
        if query.transcribe is not None:
            model = await _find(service.engine, query.transcribe, "transcribe")
            hearing = service.outbox.lane(ListenerLane, model, self._owner, self._form.samples, form, rate)
            self._listeners.append(Recogniser(self, hearing, query, partials=is_live))
        stages: list[Stage] = [*self._listeners] if self._filter is None else [self._filter, *self._listeners]
        self._inlets = stages[:] if self._filter is None else stages[:1]
        self.sessions = len(stages) * self.channels
        longest_step = max(stage.lane.step / stage.lane.model_rate for stage in stages)
        if self._filter is None:
            self.period, self._unheard = longest_step, min(map(self._next_step_at, self._listeners))
        self._most_waiting = max(_BACKLOG_SECONDS, 2 * longest_step) * self.rate * self._form.width
        models = [stage.lane.model.id for stage in stages]
        self.number, opening = service.engine.open_call(self, models, self._owner, self.channels, is_live)
        for stage, handles in zip(stages, await opening, strict=True):
            stage.handles = handles

    def close(self) -> None:
        if self.number and self.caller is not None:
            self._service.engine.end_call(self.number)
        # Its stages refer back to it, and the cycles would keep its audio until a garbage collection.
        self.caller = self._filter = None
        self._listeners, self._inlets = [], []

    def fail(self, error: QlstmError) -> None:
        if self.caller is not None:
            self.caller.fail(error)

    @property
    def has_room(self) -> bool:
        for stage in self._inlets:  # noqa: SIM110  (This runs for each frame, and `all` takes four times as long.)
            if len(stage.tracks[0].data) >= self._most_waiting:
                return False
        return True

    @property
    def has_heard_all(self) -> bool:
        """After `end`."""
        return all(listener.has_heard_all for listener in self._listeners)

    def feed(self, data: bytes | memoryview) -> None:
        """Bad samples raise InvalidInput."""
        self._fed += len(data)
        if self._partial or len(data) % self.frame_bytes:
            data, whole = self._partial + data, (len(self._partial) + len(data)) // self.frame_bytes * self.frame_bytes
            data, self._partial = data[:whole], data[whole:]
        if self._form.width == 4 and data and not np.abs(np.frombuffer(data, np.float32)).max() <= MAX_SAMPLE:
            message = f"the audio holds NaN or a sample beyond ±{MAX_SAMPLE}; expected float32 samples from -1 to 1"
            raise InvalidInput(message, code="out_of_range")
        for stage in self._inlets:
            if self.channels == 1:
                stage.tracks[0].data += data
            else:
                by_channel = np.frombuffer(data, f"u{self._form.width}").reshape(-1, self.channels).T
                for track, samples in zip(stage.tracks, by_channel, strict=True):
                    track.data += samples.tobytes()
        if self._filter is not None:
            self.unfiltered += data
        self.advance()

    def take(self, size: int) -> bytearray | None:
        """The reply to the next `size` bytes that were fed, once it is ready.

        Without a filter it is empty, and is ready when the steps that those bytes completed have been heard.
        """
        if self._filter is None:
            if self._taken + size >= self._unheard:
                return None
            self._taken += size
            return bytearray()
        if len(self.output) < size:
            return None
        reply = self.output[:size]
        del self.output[:size]
        return reply

    def end(self) -> int:
        """Feeds silence until all is out, and gives the number of bytes that remain to be taken beyond those fed."""
        missing, duration = -len(self._partial) % self.frame_bytes, self._fed // self.frame_bytes / self.rate
        seconds = [each.tail_seconds + each.step_seconds + _LOOKAHEAD_SECONDS for each in self._listeners]
        samples = self.delay + math.ceil(max(seconds, default=0) * self.rate)
        self._partial = b""
        self.feed(self._form.silence * ((samples + 1) * self.channels))
        self._tell([event for listener in self._listeners for event in listener.end(duration)])
        return 0 if self._filter is None else missing + self.delay * self.frame_bytes

    def advance(self) -> None:
        filtering = self._filter
        for listener in self._listeners:
            if not listener.away:
                listener.advance(self.most_steps, listener.lane.step)
            # The filter waits for a listener that is behind, or its output would pile up.
            if filtering is not None and listener.away and listener.is_behind(self.most_steps):
                filtering = None
        if filtering is not None and not filtering.away:
            filtering.advance(self.most_steps, 1)

    # What the lanes call

    def add_filtered(self, channel: int, data: memoryview) -> None:
        if early := self._lead_in[channel]:
            self._lead_in[channel], data = max(early - len(data), 0), data[early:]
        self.filtered[channel].data += data
        for listener in self._listeners:
            listener.tracks[channel].data += data

    def mix(self, samples: NDArray[Any]) -> None:
        """Interleaves the channels' filtered samples in place, and mixes the input in."""
        mixed = samples.reshape(self.channels, -1).T.flatten()
        if self.strength < 1:
            unfiltered = self._form.decode(self.unfiltered[: len(samples) * self._form.width])
            mixed = mixed * np.float32(self.strength) + unfiltered * np.float32(1 - self.strength)
        samples[:] = mixed if samples.dtype == np.float32 else np.rint(mixed)

    def on_heard(self, events: list[Event]) -> None:
        if self._filter is None:
            self._unheard = min(map(self._next_step_at, self._listeners))
        if events:
            self._tell(events)
        self.advance()

    def _next_step_at(self, listener: Listener) -> int:
        """How many of the caller's bytes complete the first step that it has not heard."""
        lane = listener.lane
        last_sample = ((listener.steps + 1) * lane.step - 1) * self.rate // lane.model_rate
        return (last_sample + 1 + lane.to_model.reach) * self.frame_bytes

    def _tell(self, events: list[Event]) -> None:
        for event in events:
            if self.caller is not None:
                self.caller.on_event(event)


async def _find(engine: EngineClient, name: str, role: str) -> ModelView:
    view = engine.current.get(name) or await engine.find_model(name)
    if _role_of(view.model) != role:
        raise InvalidInput(f"{role} is {name!r}, which {_WRONG_MODEL[role]}", code="wrong_model")
    return view


def _role_of(model: Model) -> str | None:
    if not (model.sample_rate and len(model.inputs) == len(model.outputs) == 1):
        return None
    if model.tokens:
        return "transcribe"
    if model.gives_audio:
        return "filter"
    return "detect" if model.output.size == 1 else None

"""The stages of a call that turn its audio into events: a detector and a recogniser."""

import math
from abc import ABC, abstractmethod
from typing import Any

from qlstm.api.audio.query import AudioQuery
from qlstm.api.audio.stages import AudioLane, Stage, StagedCall
from qlstm.model.transcript import Transcript, tail_samples
from qlstm.model.turns import MIN_SILENCE, Event, Turns
from qlstm.sessions.messages import Outcome


class ListenerLane(AudioLane["Listener"]):
    def answer(self, outcome: Outcome, tickets: list[tuple["Listener", int]]) -> None:
        steps, model = self.steps_of(outcome, tickets), self.model.model
        rows = model.decode(outcome.output, True).reshape(len(tickets), -1).tolist()
        for (listener, channel), count, values in zip(tickets, steps, rows, strict=True):
            if listener.call.caller is not None:
                listener.hear(channel, count, values)


class Listener(Stage, ABC):
    def __init__(self, call: StagedCall, lane: ListenerLane, tail: int) -> None:
        """`tail` is how many samples of silence it must hear after the audio."""
        super().__init__(call, lane)
        self.step_seconds, self.tail_seconds = lane.step / lane.model_rate, tail / lane.model_rate
        self._size = lane.model.model.output.size
        self._values: list[list[Any]] = [[] for _ in range(call.channels)]  # Each channel's latest output
        self.steps = 0  # That it has heard
        self._steps_left, self._duration = math.inf, 0.0  # Known once the audio has ended

    @property
    def has_heard_all(self) -> bool:
        return self._steps_left <= 0

    def end(self, duration: float) -> list[Event]:
        self._duration = duration
        self._steps_left = math.ceil((duration + self.tail_seconds) / self.step_seconds - 1e-9) - self.steps
        return self._finish() if self.has_heard_all else []

    def hear(self, channel: int, steps: int, values: list[Any]) -> None:
        """`values` are the output of so many steps, and then padding."""
        left = self._steps_left
        self._values[channel] = values[: (steps if steps < left else max(int(left), 0)) * self._size]
        self.away -= 1
        if not self.away:
            self.steps, self._steps_left = self.steps + steps, left - steps
            events = self._add(self._values)
            self.call.on_heard(events + self._finish() if 0 < left <= steps else events)

    @abstractmethod
    def _add(self, by_channel: list[list[Any]]) -> list[Event]: ...

    @abstractmethod
    def _finish(self) -> list[Event]: ...


class Detector(Listener):
    """Speech on any channel counts, so channels that would cancel in a mix are heard."""

    def __init__(self, call: StagedCall, lane: ListenerLane, query: AudioQuery) -> None:
        super().__init__(call, lane, 0)
        min_silence = MIN_SILENCE if query.min_silence is None else query.min_silence
        self._turns = Turns(self.step_seconds, query.threshold, query.min_speech, min_silence, query.probabilities)

    def _add(self, by_channel: list[list[float]]) -> list[Event]:
        turns = self._turns
        for probability in by_channel[0] if len(by_channel) == 1 else map(max, *by_channel):
            turns.add(probability)
        events, turns.events = turns.events, []
        return events

    def _finish(self) -> list[Event]:
        self._turns.finish(self._duration)
        events, self._turns.events = self._turns.events, []
        return events


class Recogniser(Listener):
    """Each channel is transcribed by itself."""

    def __init__(self, call: StagedCall, lane: ListenerLane, query: AudioQuery, *, partials: bool) -> None:
        super().__init__(call, lane, tail_samples(model := lane.model.model))
        self._transcripts = Transcript.for_channels(model, call.channels, query.min_silence, partials=partials)

    def end(self, duration: float) -> list[Event]:
        for transcript in self._transcripts:
            transcript.duration = duration
        return super().end(duration)

    def _add(self, by_channel: list[list[int]]) -> list[Event]:
        if len(by_channel) == 1:
            return self._transcripts[0].add(by_channel[0])
        return [event for each, ids in zip(self._transcripts, by_channel, strict=True) for event in each.add(ids)]

    def _finish(self) -> list[Event]:
        return [event for transcript in self._transcripts for event in transcript.finish()]

"""From a recogniser's token ids to utterances with their times."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

from qlstm.model.model import Model
from qlstm.model.turns import Event
from qlstm.tokens import BLANK, as_text, spell

MIN_SILENCE = 1.2  # The seconds without a token that end an utterance, as in sherpa-onnx
_TAIL_SECONDS = 0.66  # The silence that brings a recording's last words out, as in sherpa-onnx
_PAUSE_IN_WORD = 0.6  # A word's next piece may come this much later, so a shorter silence ends nothing by itself.
_LONG_SECONDS = 20  # After this an utterance ends at a word boundary, and after twice this it ends anywhere.


def tail_samples(model: Model) -> int:
    """The silence that must follow the audio."""
    return model.lag + round(_TAIL_SECONDS * (model.sample_rate or 0))


def in_order(finals: Iterable[Event]) -> list[Event]:
    return sorted(finals, key=lambda event: (event["time"], event.get("channel", 0)))


def whole_text(finals: Sequence[Event]) -> str:
    """That of one channel's events equals `text_of` its ids."""
    pieces = [event["text"] for event in finals[:1]]
    for before, event in pairwise(finals):
        joins = event.get("joins") and before.get("channel") == event.get("channel")
        pieces.append(event["text"] if joins else f" {event['text']}")
    return "".join(pieces)


class Transcript:
    """One channel's `text` events. They are the same however the ids are divided among the calls of `add`."""

    def __init__(
        self, model: Model, min_silence: float | None = None, *, channel: int | None = None, partials: bool = False
    ) -> None:
        rate, silence = model.sample_rate or 1, MIN_SILENCE if min_silence is None else min_silence
        self._tokens, self._partials = model.tokens, partials
        self._channel = {} if channel is None else {"channel": channel}
        self._frame_seconds, self._lag_seconds = model.input.size / model.output.size / rate, model.lag / rate
        # These three count frames. A frame is the audio of one id.
        self._silence, self._patience, self._long = (
            max(math.ceil(seconds / self._frame_seconds - 1e-9), 1)
            for seconds in (silence, max(silence, _PAUSE_IN_WORD), _LONG_SECONDS)
        )
        self.duration = math.inf  # Set it when the audio ends, and no time will be later.
        self._frames = 0
        self._ends_in_word = False  # Whether the text so far has no space at its end
        # The open utterance
        self._spelled = bytearray()
        self._words: list[tuple[int, int]] = []  # Each one's first frame, and its place in `_spelled`
        self._last = 0  # The frame after its latest token
        self._ends_at = math.inf  # The frame at which it ends if no token comes
        self._told, self._joins = "", False

    @classmethod
    def for_channels(
        cls, model: Model, count: int, min_silence: float | None = None, *, partials: bool = False
    ) -> list["Transcript"]:
        """If there are several, their events have a `channel`, counted from 1."""
        numbers = range(1, count + 1) if count > 1 else [None]
        return [cls(model, min_silence, channel=number, partials=partials) for number in numbers]

    def add(self, ids: Sequence[int]) -> list[Event]:
        events: list[Event] = []
        first, self._frames = self._frames, self._frames + len(ids)
        if any(ids):
            for frame, each in enumerate(ids, first):
                if each != BLANK:
                    self._add_token(frame, self._tokens[each], events)
        if self._frames >= self._ends_at:
            events += self.finish()
        return events

    def finish(self) -> list[Event]:
        """Ends the open utterance."""
        events = []
        if text := as_text(self._spelled):
            places = pairwise([*(place for _, place in self._words), len(self._spelled)])
            texts = (as_text(self._spelled[start:stop]) for start, stop in places)
            words = [
                {"text": word, "time": self._time(frame)}
                for word, (frame, _) in zip(texts, self._words, strict=True)
                if word
            ]
            events.append(self._event(text, final=True) | {"words": words})
        self._spelled, self._words, self._ends_at, self._told = bytearray(), [], math.inf, ""
        return events

    def _add_token(self, frame: int, token: str, events: list[Event]) -> None:
        spelled, starts_word = spell(token)
        if self._words:
            age = frame - self._words[0][0]
            may_end = frame - self._last >= self._silence or age >= self._long
            if (may_end and starts_word) or frame >= self._ends_at or age >= 2 * self._long:
                events += self.finish()
        if not self._words:
            self._joins = self._ends_in_word and not spelled.startswith(b" ")
        if starts_word or not self._words:
            self._words.append((frame, len(self._spelled)))
        self._spelled += spelled
        self._last, self._ends_at = frame + 1, frame + 1 + self._patience
        self._ends_in_word = not spelled.endswith(b" ")
        if self._partials and (text := as_text(self._spelled)) != self._told:
            self._told = text
            events.append(self._event(text, final=False))

    def _event(self, text: str, *, final: bool) -> Event:
        start, end = self._time(self._words[0][0]), self._time(self._last)
        event = {"type": "text", "text": text, "final": final, "time": start, "end": end, **self._channel}
        return event | {"joins": True} if self._joins else event

    def _time(self, frame: int) -> float:
        return min(round(max(frame * self._frame_seconds - self._lag_seconds, 0.0), 6), self.duration)

"""From a probability for each window of audio to the starts and ends of speech."""

from typing import Any

Event = dict[str, Any]

THRESHOLD, MIN_SPEECH, MIN_SILENCE = 0.5, 0.1, 0.5

_HYSTERESIS = 0.15  # Speech goes on down to this far below the threshold, so that it does not flicker.
_ROUNDING = 1e-9


class Turns:
    """An event's time is the start of the window in which the change began."""

    def __init__(
        self,
        window_seconds: float,
        threshold: float = THRESHOLD,
        min_speech: float = MIN_SPEECH,
        min_silence: float = MIN_SILENCE,
        tells_all: bool = False,
    ) -> None:
        self._seconds, self._tells_all = window_seconds, tells_all
        self.events: list[Event] = []  # Its owner takes them from here.
        # Each has one value for silence and one for speech.
        self._thresholds = threshold, max(threshold - _HYSTERESIS, threshold / 2)
        self._patience = min_speech - _ROUNDING, min_silence - _ROUNDING
        self._is_speaking = False
        self.windows = 0
        self._contrary = 0  # The latest windows that disagree with `_is_speaking`

    def add(self, probability: float) -> None:
        if self._tells_all:
            self.events.append(
                {"type": "probability", "time": self._time(self.windows), "value": round(probability, 6)}
            )
        self.windows += 1
        if (probability >= self._thresholds[self._is_speaking]) == self._is_speaking:
            self._contrary = 0
            return
        self._contrary += 1
        if self._contrary * self._seconds >= self._patience[self._is_speaking]:
            self._change(self._time(self.windows - self._contrary))

    def finish(self, duration: float) -> None:
        if self._is_speaking:
            self._change(min(self._time(self.windows - self._contrary), round(duration, 6)))

    def _change(self, time: float) -> None:
        self._is_speaking, self._contrary = not self._is_speaking, 0
        self.events.append({"type": "speech_start" if self._is_speaking else "speech_end", "time": time})

    def _time(self, window: int) -> float:
        return round(window * self._seconds, 6)

"""From a probability for each window of audio to the starts and ends of speech."""

from collections import deque
from dataclasses import dataclass

from qlstm.client import InvalidInput
from qlstm.voice.detector import WINDOW_SECONDS

_HYSTERESIS = 0.15  # Speech goes on down to this far below the threshold, so that it does not flicker.


@dataclass(frozen=True)
class TurnRules:
    """All but the threshold are in seconds."""

    threshold: float = 0.5
    min_speech: float = 0.05
    min_silence: float = 0.25
    padding: float = 0.5
    max_speech: float = 60.0

    def __post_init__(self) -> None:
        if not 0 < self.threshold <= 1:
            raise InvalidInput(f"the threshold is {self.threshold}; expected more than 0 and at most 1")
        for seconds in (self.min_speech, self.min_silence, self.padding, self.max_speech):
            if not seconds >= 0:
                raise InvalidInput(f"a duration is {seconds}; expected 0 seconds or more")


class Turns:
    def __init__(self, rules: TurnRules) -> None:
        self._rules = rules
        self.speaking = False
        self.speech_run = self.silence_run = 0.0  # The seconds of such windows in a row. One of them is 0.
        self.duration = 0.0  # Since this turn, or this pause between turns, began
        self._windows: deque[bytes] = deque()

    @property
    def audio(self) -> bytes:
        """The turn so far, or the one that has just ended, after its padding."""
        return b"".join(self._windows)

    def replace_audio(self, windows: list[bytes]) -> None:
        self._windows = deque(windows)

    def add(self, window: bytes, probability: float) -> bool:
        """Whether speech started or ended with this window."""
        rules = self._rules
        threshold = max(rules.threshold - _HYSTERESIS, rules.threshold / 2) if self.speaking else rules.threshold
        if probability >= threshold:
            self.speech_run, self.silence_run = self.speech_run + WINDOW_SECONDS, 0.0
        else:
            self.speech_run, self.silence_run = 0.0, self.silence_run + WINDOW_SECONDS
        self._keep(window)
        run, needed = (self.silence_run, rules.min_silence) if self.speaking else (self.speech_run, rules.min_speech)
        changed = run > 0 and run >= needed
        self.speaking ^= changed
        self.duration = run if changed else self.duration + WINDOW_SECONDS
        return changed

    def _keep(self, window: bytes) -> None:
        rules = self._rules
        if not self.speaking or len(self._windows) * WINDOW_SECONDS < rules.padding + rules.max_speech:
            self._windows.append(window)
        while not self.speaking and len(self._windows) > round((rules.padding + self.speech_run) / WINDOW_SECONDS):
            self._windows.popleft()

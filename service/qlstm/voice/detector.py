"""How likely it is that a call holds speech, one window at a time."""

import math

import numpy as np

from qlstm.client import InvalidInput, QlstmError
from qlstm.client.calls import Fields
from qlstm.voice.link import Link, Target

WINDOW_SECONDS = 0.032  # A step of Silero


def window_size(sample_rate: int) -> int:
    return round(sample_rate * WINDOW_SECONDS)


def _check(model: Fields) -> None:
    if model["gives_audio"] or sum(math.prod(port["shape"]) for port in model["outputs"]) != 1:
        raise InvalidInput(f"{model['name']} gives no single probability; expected a detector such as silero-vad")


class Detector:
    def __init__(self, target: Target, sample_rate: int, channels: int = 1) -> None:
        self.link = Link(target, sample_rate, channels, _check)
        self.sample_rate, self.channels = sample_rate, channels
        self._latest = 0.0
        self._told: QlstmError | None = None

    def probability(self, window: bytes) -> float:
        """That of the latest step which these 16-bit samples complete. It is 0 while the server is away."""
        answer = self.link.ask(np.frombuffer(window, np.int16).reshape(-1, self.channels))
        if answer is None:
            self._latest = 0.0
        elif len(answer[1]):
            self._latest = float(answer[1][-1, 0])
        return self._latest

    def new_fault(self) -> QlstmError | None:
        """The cause of an outage, once."""
        told, self._told = self._told, self.link.fault
        return None if self._told is told else self._told

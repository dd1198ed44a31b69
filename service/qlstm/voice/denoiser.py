"""Cleans a call's frames. Each keeps its length, and the audio keeps its delay whether the server answers or not."""

import math

import numpy as np

from qlstm.client import InvalidInput
from qlstm.client.calls import Fields
from qlstm.client.encodings import Bytes
from qlstm.client.resampler import longest_hold
from qlstm.voice.link import Link, Session, Target


def _check(model: Fields) -> None:
    if not model["gives_audio"]:
        raise InvalidInput(f"{model['name']} gives no audio; expected a denoiser such as dtln or gtcrn")


class Denoiser:
    """The audio passes through a delay line, in which the model's output overwrites the samples that it belongs to."""

    def __init__(self, target: Target, sample_rate: int, channels: int = 1) -> None:
        self.link = Link(target, sample_rate, channels, _check)
        self.sample_rate, self.channels = sample_rate, channels
        self._line = np.zeros((0, channels), np.int16)
        self._session: Session | None = None
        self._next = 0  # Where in the line the model's next output belongs
        self._lead_in = 0  # Output still to drop, since it is from before the session's first sample

    @property
    def delay(self) -> int:
        """In samples. It is 0 until the server has first answered."""
        return len(self._line)

    def process(self, audio: Bytes) -> bytes:
        """From interleaved 16-bit samples to as many."""
        pcm = np.frombuffer(bytes(audio), np.int16).reshape(-1, self.channels)
        answer = self.link.ask(pcm)
        if answer and answer[0] is not self._session:
            self._begin(answer[0])
        line = np.concatenate([self._line, pcm])
        if answer:
            clean = answer[1].reshape(-1, self.channels)
            clean, self._lead_in = clean[self._lead_in :], max(0, self._lead_in - len(clean))
            places = self._next + np.arange(len(clean))
            line[places[places >= 0]] = clean[places >= 0]
            self._next += len(clean) - len(pcm)
        self._line = line[len(pcm) :]
        return line[: len(pcm)].tobytes()

    def _begin(self, session: Session) -> None:
        ours, theirs = self.sample_rate, session.model["sample_rate"]
        held = longest_hold(ours, theirs) + longest_hold(theirs, ours)
        step = math.prod(session.model["inputs"][0]["shape"])
        delay = session.lag + math.ceil(step * ours / theirs + held * ours)
        self._line = np.pad(self._line, ((max(0, delay - self.delay), 0), (0, 0)))
        self._session, self._next, self._lead_in = session, self.delay, session.lag

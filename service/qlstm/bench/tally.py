"""What one load process saw."""

import time
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from qlstm.client.calls import Array, Fields

CHECKED_STEPS = 1000  # The first of each sampled session


@dataclass(frozen=True)
class Window:
    """Times on the monotonic clock, which all processes of a machine share."""

    start: float
    measured: float
    end: float


@dataclass
class Sample:
    """One session's first outputs, and the inputs that it goes round."""

    inputs: Array
    outputs: list[Array] = field(default_factory=list)
    # A call also has these.
    probabilities: list[float] = field(default_factory=list)
    texts: list[Fields] = field(default_factory=list)  # Its `text` events
    frames: int = 0  # That it sent, if it is transcribed
    delay: int = 0

    @property
    def wanted(self) -> bool:
        return len(self.outputs) < CHECKED_STEPS

    @property
    def is_answered(self) -> bool:
        return bool(self.outputs or self.probabilities or self.texts)

    def sent(self, steps: int, step_values: int) -> Array:
        return np.resize(self.inputs, (steps, step_values))


@dataclass
class Tally:
    """A frame here is one session's part of a message: an HTTP request, a simple frame, or a packed frame's row."""

    samples: dict[int, Sample] = field(default_factory=dict)
    refused: int = 0  # Sessions that the server had no capacity for
    ended: int = 0  # Sessions whose stream the server ended for capacity. Their replies are left out.
    errors: int = 0
    first_error: str | None = None
    busy: float = 0.0  # The share of a core that the process used
    detector_delays: list[float] = field(default_factory=list)  # Of the sampled calls that also have a filter
    # Four numbers for each reply: when it was due, when it came, its frames, and their steps.
    replies: "array[float]" = field(default_factory=lambda: array("d"))
    # What `sum_up` makes of them, for the measured time:
    frames: int = 0
    steps: int = 0
    missed: int = 0
    delays_ms: Array = field(default_factory=lambda: np.empty(0))
    delay_counts: Array = field(default_factory=lambda: np.empty(0))

    def fail(self, message: str, frames: int = 1) -> None:
        self.errors += frames
        self.first_error = self.first_error or message

    def miss(self, due_times: Iterable[float], frames: int = 1) -> None:
        """Leaving out the frames that were never answered would hide the worst delays. Their steps are marked -1."""
        now = time.monotonic()
        for due in due_times:
            self.replies.extend((due, now, frames, -1))

    def sum_up(self, window: Window) -> None:
        due, came, frames, steps = np.array(self.replies).reshape(-1, 4).T
        inside = (came >= window.measured) & (came < window.end) & (steps >= 0)
        self.frames, self.steps = int(frames[inside].sum()), int(steps[inside].sum())
        self.missed = int(frames[steps < 0].sum())
        timed = due >= window.measured
        self.delays_ms, which = np.unique(np.round(1000 * (came - due)[timed], 2), return_inverse=True)
        self.delay_counts = np.bincount(which, frames[timed])
        del self.replies[:]

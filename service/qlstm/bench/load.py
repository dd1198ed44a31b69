"""What to send and when, and which part of it falls to one process."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from qlstm import wire
from qlstm.bench.tally import Sample, Tally, Window
from qlstm.client.calls import Array, Fields
from qlstm.client.plans import Settings

PREPARED = 7  # Sessions go round this many inputs, so that the timed part makes none.
CHECKED_SESSIONS = 4  # In each process
CALL_PERIOD = 0.02  # What telephony sends at a time
_BURST = 64  # Frames that a late generator sends before it reads replies again


@dataclass(frozen=True)
class Load:
    model: str
    transport: Literal["packed", "stream", "http", "call"] = "packed"
    sessions: int = 256
    period: float | None = None  # Seconds between a session's frames; None is flat out
    chunks: bool = False  # Whether a frame holds a period of audio, and not one step
    seconds: float = 5.0
    warm_up: float = 1.0
    processes: int = 1
    frames: int = 4  # Packed: how many frames each process's sessions are divided into
    connections: int = 256  # HTTP: the most that each process opens
    # The rest is for calls.
    detect: str | None = None  # A detector behind the filter
    sample_rate: int | None = None  # By default the model's
    encoding: str = "pcm"


@dataclass(frozen=True)
class Share:
    """One process's part of a load."""

    settings: Settings
    load: Load
    described: Fields
    index: int
    run_id: str
    window_seconds: float = 0.0  # A step of a call's detector

    @cached_property
    def ids(self) -> list[str]:
        return [f"bench-{self.run_id}-{n}" for n in range(self.index, self.load.sessions, self.load.processes)]

    @cached_property
    def step_values(self) -> int:
        return int(self.described["input"]["size"])

    @cached_property
    def frame_values(self) -> int:
        if self.load.chunks and self.load.period:
            return max(1, round(self.load.period * self.call_rate))
        return self.step_values

    @cached_property
    def call_rate(self) -> int:
        return self.load.sample_rate or int(self.described["sample_rate"])

    @cached_property
    def frame_seconds(self) -> float:
        return self.frame_values / self.call_rate

    @property
    def step_seconds(self) -> float:
        return step_seconds(self.described)

    @property
    def call_query(self) -> Fields:
        load = self.load
        role = "transcribe" if self.described.get("tokens") else "filter" if self.described["gives_audio"] else "detect"
        return (
            {role: load.model}
            | ({"detect": load.detect} if load.detect else {})
            | {"sample_rate": self.call_rate, "encoding": load.encoding}
        )

    @property
    def model_fields(self) -> Fields:
        return {"model": self.load.model, "version": self.described["version"]}

    def inputs(self) -> Array:
        """[sessions, PREPARED, frame_values]"""
        rng = np.random.default_rng(self.index)
        return random_inputs(self.described, (len(self.ids), PREPARED), rng, self.frame_values)

    def pace(self, window: Window, places: int) -> "Pace":
        return Pace(window, self.load.period, places, self.index / self.load.processes)


@dataclass(frozen=True)
class Pace:
    """When a process's sessions, or its groups of them, fall due. These `places` are spread evenly over the period."""

    window: Window
    period: float | None
    places: int
    shift: float = 0.0  # In places, so that processes take turns

    def first_due(self, place: int) -> float:
        return self.window.start + (place + self.shift) / self.places * (self.period or 0)

    async def beat(self, calls: Sequence[Callable[[float], None]]) -> None:
        """Calls each place with the time that it falls due, or flat out just once. Returns at the window's end."""
        if self.period is None:
            for call in calls:
                call(self.window.start)
        else:
            first, gap, done = self.first_due(0), self.period / self.places, 0
            total = math.ceil((self.window.end - first) / gap)
            while done < total:
                await sleep_until(first + done * gap)
                reached = min(int((time.monotonic() - first) / gap) + 1, done + _BURST, total)
                for beat in range(done, reached):
                    calls[beat % self.places](first + beat * gap)
                done = reached
                await asyncio.sleep(0)
        await sleep_until(self.window.end)


def step_seconds(described: Fields) -> float:
    return float(math.prod(described["inputs"][0]["shape"]) / described["sample_rate"])


def choose_samples(tally: Tally, inputs: Array, sessions: Sequence[int]) -> None:
    for place in np.linspace(0, len(sessions) - 1, CHECKED_SESSIONS if len(sessions) else 0).astype(int):
        tally.samples[sessions[place]] = Sample(inputs[sessions[place]].copy())


async def sleep_until(due: float) -> None:
    # The loop's timers count whole milliseconds, and may fire early.
    while (early := due - time.monotonic()) > 0:
        await asyncio.sleep(max(early, 0.001))


async def wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    """Gives up quietly after that long."""
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def random_inputs(
    described: Fields, shape: tuple[int, ...], rng: np.random.Generator, size: int | None = None
) -> Array:
    """[*shape, size], in the most compact type that the model takes. `size` is a step's unless it is given."""
    signal: dict[str, Any] = described["input"]
    full = (*shape, size or signal["size"])
    if described["vocabulary"]:
        return rng.integers(0, described["vocabulary"], full, np.int32)
    if described["sample_rate"]:
        # Louder and softer steps, so that outputs differ enough for a mix-up to show.
        pcm: Array = rng.integers(-(2**14), 2**14, full, np.int16) >> rng.integers(0, 10, (*shape, 1), np.int16)
        return pcm
    if signal["scale"] is not None:
        limits = np.iinfo(signal["dtype"])
        codes: Array = rng.integers(limits.min, limits.max, full, signal["dtype"], endpoint=True)
        return codes
    real = rng.standard_normal(full, np.float32)
    ports = described.get("inputs", ())
    if not any(port["vocabulary"] for port in ports):
        return real
    tensors = wire.split_ports(real, ports)
    for port in ports:
        if port["vocabulary"]:
            tensors[port["name"]] = rng.integers(0, port["vocabulary"], tensors[port["name"]].shape)
    return wire.join_ports(tensors, ports, audio=False)

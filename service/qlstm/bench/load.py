"""What to send, which part of it falls to one process, and what that process saw."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from qlstm import wire
from qlstm.client.calls import Array, Fields
from qlstm.client.plans import Settings

PREPARED_STEPS = 7  # Sessions go round this many inputs, so that the timed part makes none.
CHECKED_SESSIONS = 4  # In each process
CHECKED_STEPS = 1000  # The first of each such session


@dataclass(frozen=True)
class Load:
    model: str
    transport: Literal["packed", "http"] = "packed"
    sessions: int = 256
    period: float | None = None  # Seconds between a session's steps; None is flat out
    seconds: float = 5.0
    warm_up: float = 1.0
    processes: int = 1
    frames: int = 4  # Packed: how many frames each process's sessions are divided into
    connections: int = 256  # HTTP: the most that each process opens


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

    def sent(self, steps: int) -> Array:
        return self.inputs[np.arange(steps) % len(self.inputs)]


@dataclass
class Tally:
    answers: list[tuple[float, float, int]] = field(default_factory=list)  # When due, when answered, how many steps
    missed: list[tuple[float, int]] = field(default_factory=list)  # When due and how many, for steps never sent
    samples: dict[int, Sample] = field(default_factory=dict)
    busy: float = 0.0  # The share of a core that the process used


@dataclass(frozen=True)
class Share:
    """One process's part of a load."""

    settings: Settings
    load: Load
    described: Fields
    index: int
    run_id: str

    @property
    def ids(self) -> list[str]:
        return [f"bench-{self.run_id}-{n}" for n in range(self.index, self.load.sessions, self.load.processes)]

    def inputs(self) -> Array:
        """[sessions, PREPARED_STEPS, I], in the most compact type that the model takes."""
        return random_inputs(self.described, (len(self.ids), PREPARED_STEPS), np.random.default_rng(self.index))

    def new_tally(self, inputs: Array) -> Tally:
        checked = np.linspace(0, len(inputs) - 1, CHECKED_SESSIONS).astype(int).tolist()
        return Tally(samples={session: Sample(inputs[session]) for session in checked})

    def due_times(self, window: Window, place: int, places: int) -> list[float]:
        """For one of this process's `places` sessions or frames. Those of all processes are spread over the period."""
        assert self.load.period is not None
        phase = (place + self.index / self.load.processes) / places
        due: list[float] = np.arange(window.start + phase * self.load.period, window.end, self.load.period).tolist()
        return due


async def sleep_until(due: float) -> None:
    # The loop's timers count whole milliseconds, and may fire early.
    while (early := due - time.monotonic()) > 0:
        await asyncio.sleep(max(early, 0.001))


def random_inputs(described: Fields, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    signal: dict[str, Any] = described["input"]
    full = (*shape, signal["size"])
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

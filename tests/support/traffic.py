"""Seeded HTTP and stream traffic that goes on while a test breaks servers, and keeps every output for a check.

Each session reads its input from its own place on one circular tape. A reset, or a delete and a new open,
ends a `Life` and starts another from a fresh state.
"""

import os
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import pytest
import soundfile

import qlstm
from client_models import MODEL
from either_client import either_client
from qlstm import reference
from qlstm.client.plans import Pause
from qlstm.convert.downloads import PullFailed
from qlstm.convert.recipe import Recipe
from qlstm.model import write_bundle
from qlstm.model.draft import Draft
from qlstm.model.wiring import labels_of
from random_models import random_codes
from serving import serve, wait_until

FULL = bool(os.environ.get("QLSTM_FULL_CRASH_TESTS"))
SILERO_TOLERANCE = 1e-4  # float32 sums may come in another order
PATIENCE = 180
HTTP_THREADS = 4
FRAMES_AHEAD = 3


@dataclass
class Life:
    start: int
    values: int = 0
    outputs: list = field(default_factory=list)


@dataclass
class Subject:
    """A model to test. `oracle` gives the outputs of an uninterrupted run of `[B,T,I]`."""

    folder: object
    name: str
    size: int
    tape: np.ndarray
    oracle: object
    tolerance: float
    sessions: int

    def read(self, start, count):
        return self.tape.take(np.arange(start, start + count), mode="wrap")

    def check(self, lives):
        """Compares every output with the oracle's, and returns their number and the largest difference."""
        steps, largest, spread = 0, 0.0, 0.0
        assert all(sum(map(len, life.outputs)) == life.values // self.size for life in lives)
        lives = sorted((life for life in lives if life.values >= self.size), key=lambda life: -life.values)
        while lives:
            length = lives[0].values // self.size
            batch = lives[: max(1, min(256, 10_000 // length))]
            del lives[: len(batch)]
            inputs = np.stack([self.read(life.start, length * self.size) for life in batch])
            for life, expected in zip(batch, self.oracle(inputs.reshape(len(batch), length, -1)), strict=True):
                found = np.concatenate(life.outputs).astype(float)
                largest = np.maximum(largest, np.abs(found - expected[: len(found)]).max())
                spread = max(spread, np.ptp(found))
                steps += len(found)
        assert largest <= self.tolerance, "an output is wrong"
        assert spread > 0.5, "outputs that hardly vary would hide a lost step"
        return steps, largest


@contextmanager
def integer_subject(folder):
    write_bundle(MODEL, folder / "small.safetensors")
    tape = random_codes(np.random.default_rng(1), (100_003,))
    yield Subject(folder, "small", MODEL.input.size, tape, lambda codes: reference.run(MODEL, codes), 0, 1000)


@contextmanager
def silero_subject(folder, shared):
    """Silero in float32, up to its LSTM. Its probability is often so near 0 or 1 that a lost step would not show."""
    recipe = Recipe.named("silero-vad")
    try:
        whole = recipe.float_model(recipe.download())
    except PullFailed:
        pytest.skip("Silero's wheel cannot be had")
    draft = Draft.of(whole)
    ((source, lstm),) = ((source, layer) for source, layer in draft.layers.items() if layer.kind == "lstm")
    draft.outputs = {"output": labels_of(source, lstm.output.size)}
    write_bundle(draft.model(whole.sample_rate), folder / "silero-vad.safetensors")
    tape = soundfile.read(shared / "models/speech/speech_16k.wav", dtype="int16")[0]
    with serve(folder) as untouched, qlstm.Client(untouched.url, timeout=PATIENCE) as client:

        def oracle(pcm):
            return client.infer("silero-vad", pcm)

        yield Subject(folder, "silero-vad", 512, tape, oracle, SILERO_TOLERANCE, 1000 if FULL else 100)


@pytest.fixture(scope="module", params=["integer", "silero"])
def subject(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    silero = request.param == "silero"
    with silero_subject(folder, request.getfixturevalue("shared")) if silero else integer_subject(folder) as subject:
        yield subject


class CountingClient(qlstm.Client):
    retried = 0

    def _perform(self, effect):
        self.retried += isinstance(effect, Pause)
        return super()._perform(effect)


class Traffic:
    """A tenth of the sessions use HTTP, two have a stream each, and two packed streams carry the rest."""

    def __init__(self, url, subject, timeout):
        self._url, self._subject = url, subject
        self._options = {"timeout": timeout, "patience": PATIENCE}
        self._stopping = threading.Event()
        self._lives, self._rounds, self._seen = [], Counter(), {}
        over_http = subject.sessions // 10 // HTTP_THREADS
        packed = subject.sessions - over_http * HTTP_THREADS - 2
        self._drivers = {f"http-{n}": (self._over_http, over_http) for n in range(HTTP_THREADS)} | {
            "packed-steps": (self._packed, packed // 2, "blocking", False),
            "packed-chunks": (self._packed, packed - packed // 2, "asyncio", True),
            "simple-steps": (self._simple, "asyncio", False),
            "simple-chunks": (self._simple, "blocking", True),
        }

    def __enter__(self):
        self._threads = ThreadPoolExecutor(len(self._drivers))
        self._running = [
            self._threads.submit(drive, name, np.random.default_rng(seed), *arguments)
            for seed, (name, (drive, *arguments)) in enumerate(self._drivers.items())
        ]
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        self._threads.shutdown(wait=failure is None)
        if failure is None:
            for driver in self._running:
                driver.result()

    def wait_for_progress(self, rounds=FRAMES_AHEAD + 2):
        """Returns once every driver has had new answers, more than it can have had in flight."""
        before = self._rounds.copy()

        def advanced():
            for driver in self._running:
                if driver.done():
                    driver.result()
            return all(self._rounds[name] >= before[name] + rounds for name in self._drivers)

        wait_until(advanced, PATIENCE)

    def count(self, attribute):
        """The sum over the clients or streams that have this counter."""
        return sum(getattr(each, attribute, 0) for each in list(self._seen.values()))

    def check(self):
        return self._subject.check(self._lives)

    def _begin(self, rng):
        self._lives.append(life := Life(int(rng.integers(len(self._subject.tape)))))
        return life

    def _take(self, life, count):
        life.values += count
        return self._subject.read(life.start + life.values - count, count)

    def _input(self, life, count, chunks):
        values = self._take(life, count)
        return values if chunks else values.reshape(-1, self._subject.size)

    def _length(self, rng, chunks):
        size = self._subject.size
        return int(rng.integers(1, 2 * size) if chunks else size * rng.choice([1, 1, 1, 3]))

    def _going_on(self, name, pause):
        self._rounds[name] += 1
        time.sleep(pause)
        return not self._stopping.is_set()

    def _over_http(self, name, rng, count):
        model, size = self._subject.name, self._subject.size
        with CountingClient(self._url, **self._options) as client:
            self._seen[name] = client
            sessions = [client.session(model, f"{name}-{n}") for n in range(count)]
            lives = [self._begin(rng) for _ in sessions]
            while self._going_on(name, 0.01):
                n, luck = rng.integers(count), rng.random()
                if luck < 0.01:
                    sessions[n].close()
                    sessions[n], lives[n] = client.session(model), self._begin(rng)
                elif luck < 0.02:
                    sessions[n].reset()
                    lives[n] = self._begin(rng)
                elif luck < 0.2:
                    lives[n].outputs.append(sessions[n].sequence(self._input(lives[n], 3 * size, False)))
                else:
                    lives[n].outputs.append(sessions[n].step(self._take(lives[n], size))[None])

    def _simple(self, name, rng, kind, chunks):
        with (
            either_client(kind, self._url, **self._options) as client,
            client.stream(self._subject.name, name) as stream,
        ):
            self._seen[name] = stream
            life, awaited = self._begin(rng), deque()
            while self._going_on(name, 0.02):
                if rng.random() < 0.01:
                    stream.reset()
                    life = self._begin(rng)
                (stream.send_chunk if chunks else stream.send)(self._input(life, self._length(rng, chunks), chunks))
                awaited.append(life)
                if len(awaited) > FRAMES_AHEAD:
                    awaited.popleft().outputs.append(stream.receive())
            while awaited:
                awaited.popleft().outputs.append(stream.receive())

    def _packed(self, name, rng, count, kind, chunks):
        ids = np.array([f"{name}-{n}" for n in range(count)])
        with either_client(kind, self._url, **self._options) as client, client.packed(self._subject.name) as stream:
            self._seen[name] = stream
            handles = stream.open(ids.tolist()).check().handles
            lives, awaited = [self._begin(rng) for _ in ids], deque()

            def receive():
                rows = stream.receive().check()
                for row, life in enumerate(awaited.popleft()):
                    life.outputs.append(rows.output[row, : rows.counts[row]] if chunks else rows.output[row])

            while self._going_on(name, 0.04):
                order, luck = rng.permutation(count), rng.random()
                if luck < 0.2:
                    few = order[: max(1, count // 100)]
                    if luck < 0.1:
                        stream.reset(handles[few]).check()
                    else:
                        stream.delete(handles[few]).check()
                        handles[few] = stream.open(ids[few].tolist()).check().handles
                    for n in few:
                        lives[n] = self._begin(rng)
                chosen, length = order[: rng.integers(1, count // 2)], self._length(rng, chunks)
                values = np.stack([self._input(lives[n], length, chunks) for n in chosen])
                (stream.send_chunk if chunks else stream.send)(handles[chosen], values)
                awaited.append([lives[n] for n in chosen])
                if len(awaited) > FRAMES_AHEAD:
                    receive()
            while awaited:
                receive()

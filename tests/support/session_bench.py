"""Sessions on a real device and a real store, without HTTP: fixtures, and a store whose calls a test can hold."""

import asyncio
import itertools
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Model, bundle_bytes, parse_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.errors import refusal
from qlstm.sessions.inputs import add_fingerprints
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import ANY_TOKEN, UNNUMBERED, Key, Operation, Rows, Status, new_table
from qlstm.sessions.service import Sessions
from qlstm.sessions.store import open_store
from random_models import random_codes, random_integer_lstm

INPUTS = 12
LIMITS = Limits(max_sessions=6000)
NO_HANDLES = np.empty(0, np.int64)
_stream_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def bundle():
    return parse_bundle("small", bundle_bytes(Model([random_integer_lstm(np.random.default_rng(1), INPUTS, 10)])))


@pytest.fixture(scope="module")
def catalog(device, bundle):
    with closing(Catalog(device, LIMITS)) as catalog:
        catalog.load(bundle)
        yield catalog


class Bench:
    """Sessions of the one model, named by their id alone."""

    def __init__(self, sessions):
        self.sessions, self.served = sessions, sessions.catalog.find("small")
        self.rng = np.random.default_rng(2)

    def codes(self, *shape):
        return random_codes(self.rng, (*shape, INPUTS))

    def expected(self, inputs):
        if inputs.ndim == 2:
            return self.expected(inputs[None])[0]
        return reference.run(self.served.model, inputs)

    def create(self, name):
        return self.sessions.create(key(name), "small")

    def handle(self, name):
        table = self.sessions.table
        return table.handles(np.array([table.slots[key(name)]])).item()

    async def handles(self, count):
        await asyncio.gather(*map(self.create, range(count)))
        return np.array([self.handle(name) for name in range(count)])

    def advance(self, name, inputs, step=None):
        return advance(self.sessions, key(name), self.served, Operation.SEQUENCE, inputs, step)

    async def infer(self, inputs):
        return (await self.sessions.infer(self.served.id, inputs, ""))[0]

    def many(self, handles, steps, inputs, **fields):
        operation = Operation.STEP if inputs.shape[1] == 1 else Operation.SEQUENCE
        return packed(self.sessions, self.served, operation, handles, steps, inputs, **fields)

    async def stream(self, *names, acknowledges=False, tokens=None, **options):
        """Gives a new stream and what it opened. The clock saves it only if its rows report `progress`."""
        stream = begin_stream(self.sessions, self.served, "", acknowledges)
        tokens = np.full(len(names), ANY_TOKEN) if tokens is None else tokens
        return stream, await self.sessions.open(stream.number, list(map(str, names)), tokens, create=True, **options)

    def copy(self, handles):
        """The first half of a checkpoint."""
        return self.sessions.checkpoints._copy(self.served, handles, np.zeros_like(handles), ended=False)

    def save(self, copy):
        """The second half."""
        return asyncio.create_task(self.sessions.checkpoints._save(copy))


def begin_stream(sessions, model, owner, acknowledges=False):
    sessions.begin_stream(0, number := next(_stream_numbers), model.id, owner, acknowledges)
    return sessions.checkpoints.streams[number]


def rows_of(model, operation, positions, inputs, names, owner="", frames=1, **fields):
    """One row for each of the handles or tokens in `names`, with its fingerprint, as a worker sends them."""
    table = new_table(operation, positions, inputs.size // np.size(names), names)
    rows = Rows(model.id, owner, table, inputs.reshape(-1), **fields)
    rows.columns.frames[:] = frames
    add_fingerprints(rows, model.model.input.size)
    return rows


def submit(sessions, rows, read=lambda outcome: outcome):
    """For rows that get a single outcome. The future has what `read` makes of that, or its error."""
    future = asyncio.get_running_loop().create_future()

    def deliver(outcome):
        if not future.cancelled():
            result = outcome.error or read(outcome)
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    sessions.submit(rows, deliver)
    return future


def advance(sessions, key, model, operation, inputs, step=None, token=0):
    """One row by id, as HTTP sends it. Gives the output and the step that it reached."""

    def read(outcome):
        status, reached = outcome.results.status.item(), outcome.results.step.item()
        return (outcome.output[0], reached) if status <= Status.REPEATED else refusal(key.id, status, step, reached)

    position = UNNUMBERED if step is None else step
    return submit(sessions, rows_of(model, operation, position, inputs, token, key.owner, ids=[key.id]), read)


def packed(sessions, model, operation, handles, positions, inputs, **fields):
    """A packed frame. Gives its outcome."""
    return submit(sessions, rows_of(model, operation, positions, inputs, handles, packed=True, **fields))


def open_keys(sessions, model, keys, create):
    stream, tokens = begin_stream(sessions, model, keys[0].owner), np.full(len(keys), ANY_TOKEN)
    return sessions.open(stream.number, [each.id for each in keys], tokens, create=create)


async def stored_steps(sessions):
    return {each.id: each.step for each in await sessions.list_sessions("")}


class Gate:
    """Stands before one method of a store, notes its calls, and can hold them or make them fail."""

    def __init__(self, store, method):
        self.calls, self.refuses, self._real = [], lambda *arguments: None, getattr(store, method)
        self._open = threading.Event()
        self._open.set()
        setattr(store, method, self)

    def __call__(self, *arguments):
        self.calls.append(arguments)
        assert self._open.wait(60)
        if error := self.refuses(*arguments):
            raise error
        return self._real(*arguments)

    @asynccontextmanager
    async def holding(self):
        self.calls.clear()
        self._open.clear()
        try:
            yield
        finally:
            self._open.set()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def key(name):
    return Key("", str(name))


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "state.db") as store:
        yield store


@pytest.fixture
def play(catalog, store):
    """Runs a scenario, then deletes its sessions and checks that no row, slot or byte has leaked."""

    def play(scenario, catalog=catalog, owners=(), **limits):
        async def main():
            async with Sessions(catalog, replace(LIMITS, **limits), store, owners) as sessions:
                bench = Bench(sessions)
                await scenario(bench)
                keys, most = list(sessions.table.slots), max(sessions.limits.max_queue // 4, 1)
                for first in range(0, len(keys), most):
                    await asyncio.gather(*map(sessions.delete, keys[first : first + most]), return_exceptions=True)
            table = sessions.table
            left = (bench.served.rows_used, table.slots, table.open_sessions, table.answers.bytes)
            assert left == (0, {}, 0, 0), left
            assert sessions.queue.is_empty and sessions.queue.requests.used == sessions.queue.bytes.used == 0

        asyncio.run(asyncio.wait_for(main(), 120))

    return play


@pytest.fixture
def serve_once(catalog, store):
    """Runs a scenario, and leaves its sessions in the store for the next. Gives the Sessions, which have stopped."""

    def serve_once(scenario, catalog=catalog, owners=(), **limits):
        async def main():
            async with Sessions(catalog, replace(LIMITS, **limits), store, owners) as sessions:
                await scenario(Bench(sessions))
            sessions.table.forget(np.flatnonzero(sessions.table.epoch))  # The pool is the next test's too.
            return sessions

        return asyncio.run(asyncio.wait_for(main(), 120))

    return serve_once

"""Sessions on a real device and a real store, without HTTP: fixtures, and a store whose calls a test can hold."""

import asyncio
import threading
from contextlib import asynccontextmanager, closing
from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Model, bundle_bytes, parse_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.durability.store import open_store
from qlstm.sessions.limits import Limits
from qlstm.sessions.service import Sessions
from qlstm.sessions.table import Holder, Key, Operation
from random_models import random_codes, random_integer_lstm

INPUTS = 12
LIMITS = Limits(max_sessions=6000)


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

    async def handles(self, count):
        return np.array([info.handle for info in await asyncio.gather(*map(self.create, range(count)))])

    def advance(self, name, inputs, step=None):
        return self.sessions.advance(key(name), self.served, Operation.SEQUENCE, inputs, step)

    def infer(self, inputs):
        return self.sessions.infer(self.served, inputs, "")

    def many(self, handles, steps, inputs):
        return self.sessions.advance_many(self.served, handles, np.broadcast_to(steps, len(handles)), inputs, owner="")

    async def stream(self, *names, **options):
        """Opens sessions as a stream does, and gives its holder and what it opened."""
        holder, keys = Holder(lambda: None), [key(name) for name in names]
        return holder, await self.sessions.open_many(self.served, keys, True, None, holder, **options)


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
                keys, most = list(sessions._table.slots), max(sessions.limits.max_queue // 4, 1)
                for first in range(0, len(keys), most):
                    await asyncio.gather(*map(sessions.delete, keys[first : first + most]), return_exceptions=True)
            table = sessions._table
            left = (bench.served.rows_used, table.slots, table.open_sessions, table.answers.bytes)
            assert left == (0, {}, 0, 0), left
            assert (sessions._pending, sessions._admission.bytes.used) == ({}, 0)

        asyncio.run(asyncio.wait_for(main(), 120))

    return play


@pytest.fixture
def serve_once(catalog, store):
    """Runs a scenario, and leaves its sessions in the store for the next. Gives the Sessions, which have stopped."""

    def serve_once(scenario, catalog=catalog, owners=(), **limits):
        async def main():
            async with Sessions(catalog, replace(LIMITS, **limits), store, owners) as sessions:
                await scenario(Bench(sessions))
            sessions._table.forget(np.flatnonzero(sessions._table.epoch))  # The pool is the next test's too.
            return sessions

        return asyncio.run(asyncio.wait_for(main(), 120))

    return serve_once

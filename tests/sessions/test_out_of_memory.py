"""When the host or Redis runs out of memory, only the work that met that fails, and no session is lost."""
# ruff: noqa: F811

import asyncio
import pkgutil
import sqlite3

import numpy as np
import pytest

from qlstm.errors import QlstmError
from qlstm.sessions.errors import UnknownSession
from qlstm.sessions.store import StoreUnavailable, Write, open_store
from qlstm.sessions.store.checksums import version_of
from redis_server import RedisServer
from session_bench import NO_HANDLES, bundle, catalog, key, play, serve_once, store, stored_steps, until  # noqa: F401

V1 = version_of(b"one")
PLANNING = [
    "durability.records.of_sessions",
    "durability.commits.Committer._plan_checkpoint",
    "durability.commits.Committer._note_saved",
]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("qlstm.sessions.tidying.TIDY_SECONDS", 0.02)
    monkeypatch.setattr("qlstm.sessions.durability.checkpoints._RETRY_SECONDS", 0.02)


@pytest.fixture
def fail_once(monkeypatch):
    def fail_once(place):
        """Gives a list that is empty until the call has failed."""
        path, failures = f"qlstm.sessions.{place}", []
        real = pkgutil.resolve_name(path)

        def call(*arguments, **options):
            if failures:
                return real(*arguments, **options)
            failures.append(place)
            raise MemoryError

        monkeypatch.setattr(path, call)
        return failures

    return fail_once


@pytest.mark.parametrize("place", [*PLANNING, "durability.checkpoints._Slice.take"])
def test_a_checkpoint_fails_alone_and_the_next_saves_its_steps(play, fail_once, place):
    async def scenario(bench):
        sessions, inputs = bench.sessions, bench.codes(1, 2)
        stream, opened = await bench.stream("a")
        await bench.many(opened.handles, 0, inputs[:, :1])
        fail_once(place)
        with pytest.raises(StoreUnavailable, match="no memory"):
            await sessions.sync(stream.number)
        await sessions.check_ready()
        outcome = await bench.many(opened.handles, 1, inputs[:, 1:])
        np.testing.assert_array_equal(outcome.output, bench.expected(inputs)[:, 1:])
        await sessions.sync(stream.number)
        assert await stored_steps(sessions) == {"a": 2}

    play(scenario)


def test_streams_outlive_a_failed_checkpoint_and_the_next_saves_them(play, fail_once):
    async def scenario(bench):
        sessions, told, failures = bench.sessions, [], fail_once("durability.checkpoints._Slice.take")
        sessions.workers[0] = lambda kind, *_: told.append(kind)
        streams = []
        for name, ack in (("silent", 0), ("acknowledged", 1)):
            stream, opened = await bench.stream(name, acknowledges=True)
            await bench.many(opened.handles, 0, bench.codes(1, 1), progress={stream.number: (1, ack)})
            streams.append(stream)
        sessions.checkpoints.start_checkpoints(streams)
        await until(lambda: streams[1].durable)
        assert failures and told == ["saved"]
        assert await stored_steps(sessions) == {"silent": 0, "acknowledged": 1}

    play(scenario)


@pytest.mark.parametrize("place", PLANNING)
def test_a_streams_last_checkpoint_is_only_delayed(serve_once, store, fail_once, place):
    async def scenario(bench):
        stream, opened = await bench.stream("a")
        await bench.many(opened.handles, 0, bench.codes(1, 1))
        failures = fail_once(place)
        bench.sessions.end_stream(stream.number, NO_HANDLES)
        await until(lambda: failures and not bench.sessions.checkpoints._endings)
        assert await stored_steps(bench.sessions) == {"a": 1}

    assert serve_once(scenario).checkpoints.loss is None


@pytest.mark.parametrize(
    "place",
    [
        "durability.records.long_answers",
        "durability.records.states_of",
        "durability.commits._most_bytes",
        "store.sqlite_contents.Contents.apply",
    ],
)
def test_a_commit_goes_on_where_it_can_do_without(play, fail_once, place):
    async def scenario(bench):
        await bench.create("a")
        inputs, failures = bench.codes(6), fail_once(place)
        await bench.advance("a", inputs[:3], 0)
        assert failures and await stored_steps(bench.sessions) == {"a": 3}
        np.testing.assert_array_equal((await bench.advance("a", inputs[3:], 3))[0], bench.expected(inputs)[3:])

    play(scenario)


def test_an_error_that_stops_the_server_is_not_blamed_on_the_device(serve_once, fail_once, caplog):
    async def scenario(bench):
        fail_once("durability.claims.Claimer.send")
        with pytest.raises(QlstmError, match="restarted after MemoryError") as refusal:
            await bench.create("a")
        assert "device" not in f"{refusal.value.code} {refusal.value} {caplog.messages}"

    serve_once(scenario)


def test_a_read_without_memory_is_no_damage(store):
    class WithoutMemory:
        def __getattr__(self, name):
            return getattr(real, name)

        def __enter__(self):
            return sqlite3.Connection.__enter__(real)

        def __exit__(self, *exception):
            return real.__exit__(*exception)

        def execute(self, statement, *parameters):
            if "group_concat" in statement:
                raise MemoryError
            return real.execute(statement, *parameters)

    store.put_bundle(V1, b"one")
    writes = [Write(name, store.claim([name])[0].epoch, V1, 4e9, b"state") for name in "abc"]
    store.commit(writes)
    store.commit(deletes=[each[:2] for each in writes[1:]])  # So that the sweep moves the one that remains
    real, store._tables._db = store._tables._db, WithoutMemory()
    for call in (store.sweep, lambda: store.claim(["a"]), lambda: store.get_bundle(V1)):
        with pytest.raises(MemoryError):
            call()
    store._tables._db = real
    assert (store.claim(["a"])[0].record.data, store.get_bundle(V1)) == (b"state", b"one")


class TestFullRedis:
    @pytest.fixture
    def server(self, tmp_path):
        with RedisServer(tmp_path) as server:
            yield server

    @pytest.fixture
    def store(self, server):
        with open_store(server.url) as store:
            yield store

    def test_sessions_that_are_not_loaded_can_be_deleted_beside_writes(self, server, serve_once, play):
        async def scenario(bench):
            sessions = bench.sessions
            server.admin.config_set("maxmemory", 1)
            with pytest.raises(StoreUnavailable, match="maxmemory"):
                await bench.create("new")
            calls = [call for name in range(20) for call in (bench.create(f"new-{name}"), sessions.delete(key(name)))]
            results = await asyncio.gather(*calls, return_exceptions=True)
            assert [isinstance(each, StoreUnavailable) for each in results] == [True, False] * 20
            with pytest.raises(UnknownSession):
                await sessions.delete(key("absent"))
            assert await stored_steps(sessions) == {}
            server.admin.config_set("maxmemory", 0)
            await bench.create("new")

        serve_once(lambda bench: bench.handles(20))
        play(scenario)

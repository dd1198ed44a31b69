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
from session_bench import bundle, catalog, key, play, serve_once, store, until  # noqa: F401

V1 = version_of(b"one")
PLANNING = ["records.of_sessions", "commits.Committer._plan_checkpoint", "commits.Committer._note_saved"]


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("qlstm.sessions.service.TIDY_SECONDS", 0.02)
    monkeypatch.setattr("qlstm.sessions.durability.checkpoints._RETRY_SECONDS", 0.02)


@pytest.fixture
def fail_once(monkeypatch):
    def fail_once(place):
        """Gives a list that is empty until the call has failed."""
        path, failures = f"qlstm.sessions.durability.{place}", []
        real = pkgutil.resolve_name(path)

        def call(*arguments, **options):
            if failures:
                return real(*arguments, **options)
            failures.append(place)
            raise MemoryError

        monkeypatch.setattr(path, call)
        return failures

    return fail_once


async def stored_steps(sessions):
    return {each.id: each.step for each in await sessions.list_sessions("")}


@pytest.mark.parametrize("place", [*PLANNING, "checkpoints._Slice.take"])
def test_a_checkpoint_fails_alone_and_the_next_saves_its_steps(play, fail_once, place):
    async def scenario(bench):
        async def checkpoint():
            copy = await sessions.copy_checkpoint(bench.served, opened.handles)
            await sessions.save_checkpoint(copy, np.array([True]), True)

        sessions, inputs = bench.sessions, bench.codes(1, 2)
        _, opened = await bench.stream("a")
        await bench.many(opened.handles, 0, inputs[:, :1])
        fail_once(place)
        with pytest.raises(StoreUnavailable, match="no memory"):
            await checkpoint()
        await sessions.check_ready()
        outcome = await bench.many(opened.handles, 1, inputs[:, 1:])
        np.testing.assert_array_equal(outcome.output, bench.expected(inputs)[:, 1:])
        await checkpoint()
        assert await stored_steps(sessions) == {"a": 2}

    play(scenario)


def test_the_rest_of_a_copy_is_saved_after_a_part_failed(play, fail_once):
    async def scenario(bench):
        sessions, (_, opened) = bench.sessions, await bench.stream("a", "b")
        await bench.many(opened.handles, 0, bench.codes(2, 1))
        copy = await sessions.copy_checkpoint(bench.served, opened.handles)
        fail_once("checkpoints._Slice.take")
        with pytest.raises(StoreUnavailable):
            await sessions.save_checkpoint(copy, np.array([True, False]), False)
        await sessions.save_checkpoint(copy, np.array([False, True]), True)
        assert await stored_steps(sessions) == {"a": 0, "b": 1}

    play(scenario)


@pytest.mark.parametrize("place", PLANNING)
def test_a_streams_last_checkpoint_is_only_delayed(serve_once, store, fail_once, place):
    async def scenario(bench):
        holder, opened = await bench.stream("a")
        await bench.many(opened.handles, 0, bench.codes(1, 1))
        failures = fail_once(place)
        bench.sessions.checkpoints.end_streams(bench.served, [holder], opened.handles[:0])
        await until(lambda: failures and not bench.sessions.checkpoints._endings)
        assert await stored_steps(bench.sessions) == {"a": 1}

    assert serve_once(scenario).unsaved is None


@pytest.mark.parametrize(
    "place",
    ["records.long_answers", "records.states_of", "commits._most_bytes", "store.sqlite_contents.Contents.apply"],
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
        fail_once("claims.Claimer.send")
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

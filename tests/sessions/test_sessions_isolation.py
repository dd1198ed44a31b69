"""One request, session or owner never harms another: tokens, damage, errors, names and shares."""
# ruff: noqa: F811

import asyncio
import pkgutil
import struct
from contextlib import closing

import numpy as np
import pytest

from qlstm.errors import QlstmError
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.errors import Conflict, DamagedSession, OverLimit, Overloaded, UnknownModel, UnknownSession
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import Key, Operation, Status
from qlstm.sessions.service import Sessions
from qlstm.sessions.store import Write, open_store
from redis_server import RedisServer
from session_bench import LIMITS, Bench, Gate, advance, bundle, catalog, key, open_keys, play, serve_once, store  # noqa: F401

same = np.testing.assert_array_equal
OWNERS = ("ann", "bob")


async def errors_of(*calls):
    return [type(result) for result in await asyncio.gather(*calls, return_exceptions=True)]


def rewrite(store, name, change):
    """Replaces a record by what `change` makes of it, with a right checksum."""
    (claim,) = store.claim([f"/{name}"])
    assert not store.commit([Write(f"/{name}", claim.epoch, *change(claim.record))])


def requests_with(bench, name, token, snapshot):
    sessions, inputs = bench.sessions, bench.codes(2)
    steps = [Operation.SEQUENCE, Operation.START, Operation.END, Operation.START_AND_END]
    return [
        sessions.describe(key(name), token),
        sessions.reset(key(name), token=token),
        sessions.fork(key(name), key("child"), token=token),
        sessions.export_state(key(name), token),
        sessions.import_state(key(name), snapshot, token=token),
        advance(sessions, key(name), bench.served, Operation.STEP, inputs[:1], token=token),
        *(advance(sessions, key(name), bench.served, operation, inputs, token=token) for operation in steps),
    ]


@pytest.mark.parametrize("reopened", [True, False])
def test_the_token_of_a_deleted_session_touches_nothing(play, reopened):
    async def scenario(bench):
        sessions = bench.sessions
        old = (await bench.create("a")).token
        snapshot = await sessions.export_state(key("a"), old)
        await sessions.delete(key("a"), old)
        if reopened:
            stream, opened = await bench.stream("a")
            await bench.many(opened.handles, 0, bench.codes(1, 3))
        late = [*requests_with(bench, "a", old, snapshot), sessions.delete(key("a"), old)]
        assert set(await errors_of(*late)) == {UnknownSession}
        for resume in (False, True):
            _, refused = await bench.stream("a", resume=resume, tokens=np.array([old]))
            assert (refused.status, refused.handles, refused.tokens) == (Status.UNKNOWN_SESSION, -1, 0)
        assert [each.id for each in await sessions.list_sessions("")] == ["a"] * reopened
        if reopened:
            assert (await sessions.describe(key("a"), opened.tokens.item())).step == 3 and not stream.revoked
            _, resumed = await bench.stream("a", resume=True, tokens=opened.tokens)
            assert (resumed.step, resumed.tokens, stream.revoked) == (0, opened.tokens, True)

    play(scenario)


def test_a_late_request_to_one_replica_leaves_the_new_sessions_stream_on_another_alone(catalog, tmp_path):
    async def main(store):
        async with Sessions(catalog, LIMITS, store) as first, Sessions(catalog, LIMITS, store) as second:
            here, there = Bench(first), Bench(second)
            old = (await here.create("a")).token
            snapshot = await first.export_state(key("a"))
            await second.delete(key("a"), old)
            stream, opened = await there.stream("a")
            await there.many(opened.handles, 0, there.codes(1, 3))

            late = [first.delete(key("a"), old), *requests_with(here, "a", old, snapshot)]
            assert set(await errors_of(*late)) == {UnknownSession}
            _, resumed = await here.stream("a", "absent", resume=True, tokens=np.array([old, 0]))
            assert resumed.status.tolist() == [Status.UNKNOWN_SESSION] * 2

            await second.sync(stream.number)
            assert not stream.revoked
            refused, found = first.describe(key("a"), old), first.delete(key("a"), opened.tokens.item())
            assert await errors_of(refused) == [UnknownSession] and (await found).step == 3
            assert await errors_of(second.describe(key("a"))) == [UnknownSession]

    with RedisServer(tmp_path) as redis, open_store(redis.url) as shared:
        asyncio.run(main(shared))


def test_each_opening_gets_its_own_token_which_outlives_changes_and_a_restart(serve_once):
    tokens = {}

    async def scenario(bench):
        sessions = bench.sessions
        tokens["created"] = (await bench.create("created")).token
        snapshot = await sessions.export_state(key("created"))
        tokens["forked"] = (await sessions.fork(key("created"), key("forked"))).token
        tokens["imported"] = (await sessions.import_state(key("imported"), snapshot, 0, only_new=True)).token
        assert (await sessions.import_state(key("imported"), snapshot, 0, only_new=True)).token == tokens["imported"]
        with pytest.raises(Conflict, match="exists already"):
            await sessions.import_state(key("created"), snapshot, 0, only_new=True)
        tokens["packed"] = (await bench.stream("packed"))[1].tokens.item()
        await advance(sessions, key("started"), bench.served, Operation.START, bench.codes(1))
        tokens["started"] = (await sessions.describe(key("started"))).token
        for name, token in tokens.items():
            await advance(sessions, key(name), bench.served, Operation.START, bench.codes(2), token=token)
            await sessions.import_state(key(name), snapshot, token=token)
            assert (await sessions.reset(key(name), token=token)).token == token

    async def afterwards(bench):
        assert {name: (await bench.sessions.describe(key(name))).token for name in tokens} == tokens
        first = await bench.sessions.list_sessions("", limit=2)
        listed = first + await bench.sessions.list_sessions("", after=first[-1].id)
        assert [(each.id, each.token) for each in listed] == sorted(tokens.items())
        assert await bench.sessions.list_sessions("ann") == []

    serve_once(scenario)
    assert len(set(tokens.values())) == 5 and all(0 < token < 2**53 for token in tokens.values())
    serve_once(afterwards)


def as_format_1(record):
    """Its header ended before the token, and every output followed the state."""
    return record.version, record.expires_at, b"\1" + record.data[1:49] + record.data[57:] + record.answer


def test_records_of_format_1_open_whole(serve_once, store):
    inputs = np.random.default_rng(0).integers(-128, 128, (9, 12), np.int8)

    async def requests(bench):
        ended = advance(bench.sessions, key("ended"), bench.served, Operation.END, inputs[:4], 0)
        calls = [bench.advance("step", inputs[:1], 0), bench.advance("sequence", inputs[:5], 0), ended]
        for output, step in await asyncio.gather(*calls):
            same(output, bench.expected(inputs)[:step])

    async def scenario(bench):
        await asyncio.gather(*map(bench.create, ("step", "sequence", "ended")))
        await requests(bench)

    async def afterwards(bench):
        (listed, _) = await bench.sessions.list_sessions("")
        await requests(bench)
        assert listed.token == (await bench.sessions.describe(key("sequence"))).token != 0
        output, _ = await advance(
            bench.sessions, key("sequence"), bench.served, Operation.SEQUENCE, inputs[5:], 5, listed.token
        )
        same(output, bench.expected(inputs)[5:])
        assert (await bench.sessions.list_sessions(""))[0].token == listed.token

    serve_once(scenario)
    for name in ("step", "sequence", "ended"):
        rewrite(store, name, as_format_1)
    serve_once(afterwards)


def test_a_repeat_whose_answer_the_store_dropped_says_so(serve_once, store):
    inputs = np.ones((4, 12), np.int8)

    def requests(bench):
        return bench.advance("a", inputs, 0), advance(bench.sessions, key("b"), bench.served, Operation.END, inputs, 0)

    async def scenario(bench):
        await asyncio.gather(bench.create("a"), bench.create("b"), *requests(bench))

    async def afterwards(bench):
        for error in await asyncio.gather(*requests(bench), return_exceptions=True):
            assert (error.code, error.step) == ("answer_dropped", 4)

    serve_once(scenario)
    for name in "ab":
        rewrite(store, name, lambda record: record[:3])
    serve_once(afterwards)


DAMAGE = {
    "empty": lambda data: b"",
    "unknown format": lambda data: b"\xff" + data[1:],
    "cut": lambda data: data[:-1],
    "longer": lambda data: data + b"\0",
    "name no text": lambda data: data.replace(b"small", b"sm\xffll"),
    "name too long": lambda data: data[:3] + b"\xff\xff" + data[5:],
    "a whole step buffered": lambda data: data[:5] + struct.pack("<I", 12) + data[9:] + bytes(12),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_session_fails_alone_until_it_is_deleted(serve_once, play, store, damage):
    async def scenario(bench):
        await asyncio.gather(bench.create("bad"), bench.create("good"))

    async def afterwards(bench):
        sessions, inputs = bench.sessions, bench.codes(1)
        bad, good = await asyncio.gather(
            *(bench.advance(name, inputs) for name in ("bad", "good")), return_exceptions=True
        )
        assert bad.code == "damaged_session" and "'bad'" in str(bad)
        same(good[0], bench.expected(inputs))
        calls = requests_with(bench, "bad", 0, await sessions.export_state(key("good")))
        assert set(await errors_of(*calls, bench.create("bad"), sessions.fork(key("good"), key("bad")))) == {
            DamagedSession
        }
        assert (await bench.stream("bad", "good"))[1].status.tolist() == [Status.DAMAGED_SESSION, Status.REPEATED]
        listed = (await sessions.list_sessions(""))[0]
        with pytest.raises(Overloaded):
            await bench.create("third")
        assert await sessions.delete(key("bad"), listed.token) is None
        assert (await bench.create("bad")).step == 0

    serve_once(scenario)
    rewrite(store, "bad", lambda record: (*record[:2], DAMAGE[damage](record.data)))
    play(afterwards, max_sessions=2)


def test_a_session_whose_bundle_is_gone_can_be_deleted(serve_once, play, store):
    async def afterwards(bench):
        assert await errors_of(bench.sessions.describe(key("a"))) == [DamagedSession]
        assert await bench.sessions.delete(key("a")) is None

    serve_once(lambda bench: bench.create("a"))
    store.put_bundle("0" * 16, b"no bundle")
    rewrite(store, "a", lambda record: ("0" * 16, *record[1:]))
    play(afterwards)


def failing_once(real):
    calls = []

    def call(*arguments, **options):
        calls.append(None)
        if len(calls) == 1:
            raise MemoryError
        return real(*arguments, **options)

    return call


@pytest.mark.parametrize(
    "place",
    [
        "table.SessionTable.slot_of",
        "durability.claims.Claimer._divide",
        "durability.records.read_session",
        "durability.records.restore",
        "stepping._Stepping._check",
        "batches.copy_input",
        "batches.as_type",
        "table.Change.__post_init__",
        "durability.records.of_change",
        "store.sqlite.SqliteStore.commit",
    ],
)
def test_any_error_on_a_requests_way_fails_that_request_alone(serve_once, play, monkeypatch, place):
    inputs = np.random.default_rng(0).integers(-128, 128, (40, 12), np.int8)

    async def scenario(bench):
        await bench.create("a")
        await bench.advance("a", inputs[:2])

    async def afterwards(bench):
        path = f"qlstm.sessions.{place}"
        monkeypatch.setattr(path, failing_once(pkgutil.resolve_name(path)))
        failed = bench.advance("a", inputs[2:], 2)
        await asyncio.sleep(0)  # Or the two would be rows of one job.
        retried = bench.advance("a", inputs[2:], 2)
        with pytest.raises(QlstmError) as refusal:
            await failed
        assert refusal.value.code in ("internal_error", "store_unavailable")
        same((await retried)[0], bench.expected(inputs)[2:])

    serve_once(scenario)
    play(afterwards)


def test_a_failed_chore_or_input_spares_the_jobs_beside_it(play):
    async def scenario(bench):
        await bench.handles(2)
        inputs = bench.codes(2)
        good = bench.advance(1, inputs)
        calls = [bench.sessions.control([], lambda *_: 1 / 0), bench.advance(0, np.full((2, 12), "x"))]
        assert await errors_of(*calls) == [QlstmError] * 2
        same((await good)[0], bench.expected(inputs))

    play(scenario)


def test_a_stored_version_opens_only_for_its_owner_and_a_removed_model_gets_no_new_sessions(
    serve_once, device, bundle, store
):
    limits, own, snapshots = Limits(max_sessions=8), Key("ann", "a"), []

    async def scenario(bench):
        await bench.sessions.create(own, "small")
        snapshots.append(await bench.sessions.export_state(own))

    async def main(catalog):
        async with Sessions(catalog, limits, store, OWNERS) as sessions:
            for name, owner in [("other", "ann"), ("n" * 70_000, "ann"), ("small", "bob")]:
                with pytest.raises(UnknownModel):
                    await sessions.find_model(name, bundle.version, owner)
            assert not catalog.versions
            served, new = catalog.by_id[await sessions.find_model("small", bundle.version, "ann")], Key("ann", "b")
            inputs = np.zeros((1, 12), np.int8)
            assert (await open_keys(sessions, served, [own], True)).status == Status.REPEATED
            assert (await advance(sessions, own, served, Operation.STEP, inputs))[1] == 1
            openings = [
                sessions.create(new, "small", bundle.version),
                open_keys(sessions, served, [new], True),
                sessions.fork(own, new),
                sessions.import_state(new, *snapshots),
                advance(sessions, new, served, Operation.START, inputs),
                sessions.infer(served.id, inputs[None], "ann"),
            ]
            assert set(await errors_of(*openings)) == {UnknownModel}
            assert (served.rows_used, store.counts().sessions) == (1, 1)

    serve_once(scenario)
    with closing(Catalog(device, limits)) as empty:
        asyncio.run(main(empty))


def keys_of(owner, count):
    return [Key(owner, str(number)) for number in range(count)]


def test_no_owner_takes_all_the_sessions_even_after_a_restart(serve_once):
    async def scenario(bench):
        opened = await open_keys(bench.sessions, bench.served, keys_of("ann", 40), True)
        assert opened.status.tolist() == [Status.OK] * 30 + [Status.TOO_MANY_SESSIONS] * 10

    async def afterwards(bench):
        with pytest.raises(Overloaded, match="your share of the limit of 40 sessions"):
            await bench.sessions.create(Key("ann", "more"), "small")
        await bench.sessions.delete(Key("ann", "0"))
        await bench.sessions.create(Key("ann", "more"), "small")
        assert not (await open_keys(bench.sessions, bench.served, keys_of("bob", 10), True)).status.any()

    serve_once(scenario, owners=OWNERS, max_sessions=40)
    serve_once(afterwards, owners=OWNERS, max_sessions=40)


def test_a_single_owner_gets_all_the_sessions(play):
    async def scenario(bench):
        assert not (await open_keys(bench.sessions, bench.served, keys_of("ann", 40), True)).status.any()

    play(scenario, owners=["ann"], max_sessions=40)


@pytest.mark.parametrize(("steps", "ids"), [(1, 0), (90, 0), (0, 24)], ids=["requests", "bytes", "slots"])
def test_no_owner_takes_the_whole_queue(play, store, steps, ids):
    gate = Gate(store, "commit")

    async def scenario(bench):
        sessions, calls = bench.sessions, []
        await asyncio.gather(*(sessions.create(Key(owner, "a"), "small") for owner in OWNERS))

        def ask(owner):
            if steps:
                return advance(sessions, Key(owner, "a"), bench.served, Operation.SEQUENCE, bench.codes(steps))
            keys = [Key(owner, f"{len(calls)}-{number}") for number in range(ids - 1)]
            return sessions.control([Key(owner, "a"), *keys], lambda *_: (None, None))

        async with gate.holding():
            calls.append(sessions.reset(Key("ann", "a")))
            with pytest.raises(Overloaded):
                while True:
                    call = ask("ann")
                    await asyncio.sleep(0)
                    calls.append(call.result() if call.done() else call)
            calls.append(ask("bob"))
            with pytest.raises(OverLimit, match="your share of the limit is 6000"):
                await advance(sessions, Key("ann", "a"), bench.served, Operation.SEQUENCE, bench.codes(300))
        await asyncio.gather(*calls)

    play(scenario, owners=OWNERS, max_sessions=8, max_queue=16, max_queue_bytes=8000)


def test_stateless_work_leaves_rows_for_sessions(play, device, bundle):
    async def scenario(bench):
        await bench.handles(8)
        await asyncio.gather(*(bench.advance(name, bench.codes(1)) for name in range(8)))
        endless = np.broadcast_to(bench.codes(1), (16, 60_000, 12))
        calls = [asyncio.create_task(bench.infer(endless)) for _ in range(3)]
        await asyncio.sleep(0)
        await bench.advance(0, bench.codes(1))
        assert not any(call.done() for call in calls)
        for call in calls:
            call.cancel()

    with closing(Catalog(device, Limits(max_sessions=8))) as small:
        small.load(bundle)
        play(scenario, catalog=small, max_sessions=8)


def test_team_stalls_are_counted(play, device, monkeypatch):
    async def scenario(bench):
        for stalls in (2, 2, 5):
            monkeypatch.setattr(device, "team_stalls", stalls)
            bench.sessions.update_metrics()
            assert bench.sessions.metrics.registry.get_sample_value("qlstm_team_stalls_total") == stalls

    play(scenario)

"""The parts of the sessions that need no device."""

import hashlib

import msgpack
import numpy as np
import pytest

from qlstm.sessions.durability.snapshot import MAGIC, Snapshot
from qlstm.sessions.errors import InvalidSnapshot
from qlstm.sessions.inputs import fingerprint_steps
from qlstm.sessions.scheduler import PIECE_SECONDS, PIECE_STEPS, BatchBudget, Scheduler
from qlstm.sessions.turns import Turns


@pytest.mark.parametrize("seed", range(10))
def test_the_scheduler_runs_every_step_once_in_order_and_within_budget(seed):
    rng, scheduler = np.random.default_rng(seed), Scheduler()
    budgets = {
        "a": BatchBudget(16, 100),
        "b": BatchBudget(50, 20),
        "c": BatchBudget(40, 100, 1),
        "d": BatchBudget(8, 100, 3),
    }
    runs = [
        (rng.choice(list(budgets)), int(rng.integers(1, 60)), int(rng.choice([1, 1, 2, 3, 8, 90]))) for _ in range(30)
    ]
    done = [np.zeros(sessions, int) for _, sessions, _ in runs]
    for index, (model, sessions, steps) in enumerate(runs):
        scheduler.add(index, model, budgets[model], sessions, steps)
    while plans := [plan for _ in range(3) if (plan := scheduler.next())]:
        for plan in plans:
            (model,) = {part.model for part in plan.parts}
            assert plan.sessions == sum(part.sessions for part in plan.parts) <= budgets[model].sessions
            assert 0 < plan.sessions * plan.steps <= budgets[model].work and plan.steps <= budgets[model].steps
            for part in plan.parts:
                progress = done[part.run][part.first : part.first + part.sessions]
                assert set(progress) == {part.position}
                progress += plan.steps
            scheduler.done(plan, rng.uniform(0, 2 * PIECE_SECONDS))
    assert [set(progress) for progress in done] == [{steps} for _, _, steps in runs]


@pytest.mark.parametrize(("pace", "piece"), [(PIECE_SECONDS / 50, 50), (1e-9, PIECE_STEPS)])
def test_pieces_fit_the_pace_of_the_device(pace, piece):
    scheduler = Scheduler()
    scheduler.add("long", "model", BatchBudget(64, 10**6), 1, 10**6)
    for _ in range(10):
        plan = scheduler.next()
        scheduler.done(plan, plan.steps * pace)
    assert plan.steps == pytest.approx(piece, abs=1)


def test_a_slow_model_that_feeds_back_runs_chunks_and_sequences_in_the_same_full_batches():
    scheduler, budget, sizes = Scheduler(), BatchBudget(512, 512, 1), []
    scheduler.add("long", "model", budget, 1, 3)
    for chunk in range(200):
        scheduler.add(chunk, "model", budget, 1, 1 + chunk % 2)
    while plan := scheduler.next():
        sizes.append((plan.sessions, plan.steps))
        scheduler.done(plan, 10 * PIECE_SECONDS)
    assert sizes == [(201, 1), (101, 1), (1, 1)]


def test_a_model_that_feeds_back_shares_batches_among_short_rows_and_runs_long_ones_in_full_pieces():
    scheduler, budget, sizes = Scheduler(), BatchBudget(512, 512, 512, prefers_single_steps=True), []
    for chunk in range(200):
        scheduler.add(chunk, "model", budget, 1, 1 + chunk % 2)
    for recording in range(40):
        scheduler.add(f"long {recording}", "model", budget, 1, 10 + 16 * (recording == 0))
    while plan := scheduler.next():
        sizes.append((plan.sessions, plan.steps))
        scheduler.done(plan, 10 * PIECE_SECONDS)
    assert sizes == [(200, 1), (40, 1), (100, 1), *[(40, 1)] * 9, (1, 16)]


def test_short_chunks_run_whole_and_together_without_waiting_for_a_piece():
    scheduler, budget = Scheduler(), BatchBudget(4096, 10**5)
    scheduler.add("long", "model", budget, 1, 10**5)
    assert scheduler.next().sessions == 1
    for worker in range(14):
        scheduler.add(worker, "model", budget, 100, 2 + worker % 2)
    assert [(plan.sessions, plan.steps) for plan in iter(scheduler.next, None)] == [(700, 2), (700, 3)]


def test_single_steps_and_sequences_both_get_their_turn():
    scheduler, order = Scheduler(), []
    scheduler.add("long", "model", BatchBudget(64, 1000), 1, 10**6)
    for _ in range(4):
        scheduler.add("single", "model", BatchBudget(64, 1000), 1, 1)
        plan = scheduler.next()
        order.append(plan.parts[0].run)
        scheduler.done(plan, 0.001)
    assert order == ["single", "long", "single", "long"]


@pytest.mark.parametrize("seed", range(10))
def test_turns_keep_each_sessions_order_and_never_deadlock(seed):
    rng, turns = np.random.default_rng(seed), Turns(8)
    jobs = [rng.choice(8, rng.integers(1, 4), replace=False) for _ in range(200)]
    running, finished, joined = [], set(), 0
    while joined < len(jobs) or running:
        if joined < len(jobs) and (not running or rng.random() < 0.6):
            slots = jobs[joined]
            if turns.join_rows(slots, [joined].__getitem__) is None if len(slots) == 1 else turns.join(joined, slots):
                running.append(joined)
            joined += 1
            continue
        job = running.pop(rng.integers(len(running)))
        assert all(earlier in finished for earlier in range(job) if set(jobs[earlier]) & set(jobs[job]))
        finished.add(job)
        running += turns.leave(jobs[job])
    assert len(finished) == len(jobs) and len(turns.idle(np.arange(8))) == 8


@pytest.mark.parametrize("width", [5, 8])
def test_fingerprints_add_up_and_notice_any_bit_and_any_order(width):
    inputs = np.random.default_rng(0).integers(0, 256, (1, 6, width), np.uint8)
    pieces = fingerprint_steps(inputs[:, :2]) + fingerprint_steps(inputs[:, 2:], 2)
    assert pieces == fingerprint_steps(inputs)
    flips = np.packbits(np.eye(inputs.size * 8, dtype=bool), axis=1).reshape(-1, 6, width)
    variants = np.concatenate([inputs, inputs ^ flips, inputs[:, ::-1], inputs[:, :, ::-1]])
    assert len(set(fingerprint_steps(variants))) == len(variants)


def test_a_snapshot_survives_and_any_damage_is_refused():
    snapshot = Snapshot("model", "0123", bytes(range(40)))
    data = snapshot.to_bytes()
    assert Snapshot.parse(data) == snapshot
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(InvalidSnapshot):
                Snapshot.parse(damaged)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\2\0" + msgpack.packb({}), "format 2"),
        (b"\1\0\xc1", "malformed"),
        (b"\1\0" + msgpack.packb({"model": "m", "version": "v", "state": "text"}), "malformed"),
        (b"\1\0" + b"\x81\xa1a" * 5000, "malformed"),
    ],
    ids=["newer", "no msgpack", "wrong field", "deep"],
)
def test_a_snapshot_with_a_right_checksum_is_still_checked(content, message):
    with pytest.raises(InvalidSnapshot, match=message):
        Snapshot.parse(MAGIC + content + hashlib.sha256(MAGIC + content).digest())

"""Groups that share a session's cells: the same bytes as one group, and the fallback when they cannot wait."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Device, Pipeline, runner
from qlstm.model import Context, Model, Signal
from random_models import random_codes, random_float_lstm, random_integer_lstm

pytestmark = pytest.mark.exactness


def with_teams(device, patience=1 << 26):
    """The device as a GPU would use it. On a CPU that is the portable kernels, with a team of one group a core."""
    if device.info.compute_units < 2:
        pytest.skip("a team needs two compute units")
    if device.kernels == "tensor-core":
        return device
    teamed = Device(device.info, "portable")
    # A processor looks at a mailbox far faster than a GPU does, and its threads may have to wait for a core.
    defines = {**teamed.family.defines, "PATIENCE": patience}
    # PoCL 3.1's optimiser loses a projection that only some of a member's warps take part in. It is never asked to run
    # teams outside this test.
    teamed.family = replace(teamed.family, teams_can_wait=True, defines=defines, build_options=("-cl-opt-disable",))
    return teamed


def waits(pipeline, sessions, steps):
    return any(launch.variant.mail_bytes for launch in pipeline._runner.plan(sessions, steps))


@pytest.mark.parametrize(
    "layer",
    [
        random_integer_lstm(np.random.default_rng(1), 30, 515),
        random_integer_lstm(np.random.default_rng(2), 50, 700, 210, peephole=True, layer_norm=True),
        random_float_lstm(np.random.default_rng(3), 20, 400, 100, layer_norm=True),
    ],
    ids=["plain", "options", "float"],
)
def test_a_team_computes_what_the_reference_does(device, layer):
    model = Model([layer])
    pipeline = Pipeline(with_teams(device), model, rows=512, precompile=False)
    assert waits(pipeline, 3, 4)
    for sessions in (3, 141) if device.info.kind == "gpu" else (3,):
        x = model.encode(np.random.default_rng(4).normal(0, 0.5, (sessions, 6, layer.input.size)))
        states = np.tile(model.fresh_state(), (sessions, 1))
        output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, [1, 5], axis=1)], axis=1)
        np.testing.assert_allclose(output, reference.run(model, x), rtol=0, atol=1e-5)
    if device.kernels == "tensor-core":
        assert waits(pipeline, 3, 4), "a team stalled"


def drop_a_member(batch, launch=-1):
    """The launch lacks its last group, so the rest of that team waits in vain."""
    call = batch._calls[launch]
    assert call.variant.mail_bytes
    batch._calls[launch] = call._replace(grid=(call.grid[0] - call.group[0], 1))


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(runner, "monotonic", lambda: clock.now)
    return clock


def test_after_a_stall_the_batches_in_flight_run_again(device, caplog, clock):
    rng = np.random.default_rng(5)
    layer = random_integer_lstm(rng, 30, 515)
    source = Signal(10, "int8", layer.input.scale, layer.input.zero_point)
    model = Model([Context(input=source, output=layer.input), layer])
    pipeline = Pipeline(with_teams(device), model, rows=8, precompile=False)
    x = random_codes(rng, (2, 12, 10))
    rows = pipeline.pool.allocate(4).reshape(2, 2)
    batches = [pipeline.batch(2, 4) for _ in range(3)]
    drop_a_member(batches[0])
    for turn, batch in enumerate(batches):
        batch.source[:], batch.target[:] = rows[(turn + 1) % 2] if turn else FRESH_ROW, rows[turn % 2]
        batch.input[:] = x[:, 4 * turn : 4 * turn + 4]
        batch.launch()
    for batch in batches:
        batch.wait()
    np.testing.assert_array_equal(np.concatenate([batch.output for batch in batches], axis=1), reference.run(model, x))
    assert "slower kernels" in caplog.text
    assert not waits(pipeline, 2, 4)


def test_teams_return_after_a_pause_that_grows_while_they_stall(device, clock):
    rng = np.random.default_rng(1)
    model = Model([random_integer_lstm(rng, 30, 515)])
    pipeline = Pipeline(with_teams(device, patience=1 << 10), model, rows=8, precompile=False)
    x, rows, stalls = random_codes(rng, (2, 4, 30)), pipeline.pool.allocate(2), pipeline.device.team_stalls

    def run(stall=False):
        """Whether the batch was planned with teams."""
        batch = pipeline.batch(2, 4)
        teamed = any(call.variant.mail_bytes for call in batch._calls)
        if stall:
            drop_a_member(batch)
        batch.source[:], batch.target[:], batch.input[:] = FRESH_ROW, rows, x
        batch.launch()
        batch.release()
        np.testing.assert_array_equal(batch.output, reference.run(model, x))
        return teamed

    for quiet, pause in [(0, 1), (0, 2), (3600, 1)]:
        clock.now += quiet
        run(stall=True)
        clock.now += pause - 0.25
        assert not run()
        clock.now += 0.25
    assert pipeline.device.team_stalls == stalls + 3
    assert run(stall=True)


@pytest.mark.slow
def test_after_a_stall_no_window_has_moved_on(device, clock):
    rng = np.random.default_rng(5)
    model = Model([random_integer_lstm(rng, 30, 515)], window=3)
    pipeline = Pipeline(with_teams(device), model, rows=8, precompile=False)
    x, rows, stalls = random_codes(rng, (1, 4, 30)), pipeline.pool.allocate(2), pipeline.device.team_stalls
    pipeline.run(np.array([FRESH_ROW]), rows[:1], x[:, :1])
    batches = [pipeline.batch(1, 1) for _ in range(3)]
    drop_a_member(batches[0], -2)
    for turn, batch in enumerate(batches):
        batch.source[:], batch.target[:], batch.input[:] = rows[turn % 2], rows[1 - turn % 2], x[:, 1 + turn]
        batch.launch()
    for batch in batches:
        batch.wait()
    np.testing.assert_array_equal(np.hstack([batch.output for batch in batches]), reference.run(model, x)[:, 1:])
    assert pipeline.device.team_stalls == stalls + 1

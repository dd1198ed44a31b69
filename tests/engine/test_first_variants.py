"""A model runs on its first variants while the others are built, and gives the same codes throughout."""

from contextlib import closing

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import Builder, Device, Pipeline
from qlstm.engine import builder as builder_module
from qlstm.engine.compiler import Compiler
from qlstm.model import Model, write_bundle
from random_models import random_codes, random_integer_lstm
from serving import serve, wait_until

MODEL = Model([random_integer_lstm(np.random.default_rng(0), 5, 8)])
SHAPES = [(1, 1), (3, 4), (70, 1), (70, 2)]


@pytest.fixture
def builder(device, tmp_path, monkeypatch):
    """It has no record of earlier builds."""
    if device.may_limit_groups:
        pytest.skip("the device waits for all variants")
    monkeypatch.delenv("QLSTM_VARIANTS")
    monkeypatch.setattr(builder_module.platformdirs, "user_cache_path", lambda name: tmp_path)
    yield (builder := Builder(device))
    builder.stop()


def checked_variants(pipeline):
    """Runs batches of several shapes, and returns the variants that they used."""
    for shape in SHAPES:
        x = random_codes(np.random.default_rng(1), (*shape, 5))
        np.testing.assert_array_equal(pipeline.infer(x), reference.run(MODEL, x))
    return {launch.variant for shape in SHAPES for launch in pipeline._runner.plan(*shape)}


@pytest.mark.slow
def test_batches_build_nothing_and_take_up_the_variants_that_arrive(device, builder, monkeypatch):
    with builder.holding_background():
        pipeline = Pipeline(device, MODEL, 256, builder=builder)
        with monkeypatch.context() as patch:
            patch.delattr(Device, "kernel")
            assert len(checked_variants(pipeline)) == 2 and pipeline.kernels_building
    with closing(pipeline):
        while pipeline.kernels_building:
            checked_variants(pipeline)
            wait_until(
                lambda: pipeline._runner._usable is not pipeline._runner.loader.loaded or not pipeline.kernels_building
            )
        best = {each.source for each in checked_variants(pipeline)}
    with closing(Pipeline(device, MODEL, 256, precompile=False)) as lazy:
        assert best == {launch.variant.source for shape in SHAPES for launch in lazy._runner.plan(*shape)}

    monkeypatch.delattr(Compiler, "build")
    with closing(Pipeline(device, MODEL, 256, builder=Builder(device))) as warm:
        assert not warm.kernels_building and best == {each.source for each in checked_variants(warm)}


def test_variants_that_fail_are_logged_once_and_left_out(device, builder, monkeypatch, caplog):
    with builder.holding_background():
        pipeline, build = Pipeline(device, MODEL, 256, builder=builder), Compiler.build
        monkeypatch.setattr(Compiler, "build", lambda self, each: build(self, each._replace(source="#error spoilt")))
    with closing(pipeline):
        wait_until(lambda: not pipeline.kernels_building)
        assert len(checked_variants(pipeline)) == 2
    assert caplog.text.count("goes on without") == 1


def test_a_model_can_be_closed_while_it_waits_for_variants(device, builder):
    with builder.holding_background():
        Pipeline(device, MODEL, 256, builder=builder).close()


def test_a_server_counts_the_kernels_that_it_is_building(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    held = (
        "from qlstm.engine import builder; make = builder.Builder.__init__\n"
        "def held(self, device): make(self, device); self._background.holds = 1; self._records /= 'none'\n"
        "builder.Builder.__init__ = held; builder.Builder._record = lambda *_: None"
    )
    with serve(tmp_path, "--device", "cpu", prelude=held, env={"QLSTM_VARIANTS": ""}) as server:
        server.call("POST", server.open("small") + "/step", input=[0] * 5)
        assert server.metric("qlstm_kernels_building") > 0

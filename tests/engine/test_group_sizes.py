"""A device on which a kernel takes smaller work-groups than the device itself does."""

from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest

from qlstm import reference
from qlstm.engine import Device, Gemm, Pipeline
from qlstm.engine import device as device_module
from qlstm.engine.local_memory import NVIDIA
from qlstm.errors import DeviceError
from qlstm.model import GemmSpec, Model
from random_models import random_codes, random_integer_lstm

SPEC = GemmSpec(b=random_codes(np.random.default_rng(0), (20, 9)), a_dtype="int8")


def limited(device, monkeypatch, limit):
    launch = cl.enqueue_nd_range_kernel

    def strict_launch(queue, kernel, grid, group, *rest):
        assert group[0] <= limit
        return launch(queue, kernel, grid, group, *rest)

    portable = Device(device.info, "portable")
    monkeypatch.setattr(device_module, "largest_group", lambda kernel, handle: limit)
    monkeypatch.setattr(Device, "may_limit_groups", True)
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", strict_launch)
    return portable


def test_a_model_gets_groups_that_its_kernels_take(device, monkeypatch):
    portable, rng = limited(device, monkeypatch, 48), np.random.default_rng(1)
    model = Model([random_integer_lstm(rng, 5, 8)])
    x = random_codes(rng, (3, 4, 5))
    output = Pipeline(portable, model, rows=8, precompile=False).infer(x)
    np.testing.assert_array_equal(output, reference.run(model, x))
    assert portable.family.max_warps == 4


def test_so_does_a_product(device, monkeypatch):
    a = random_codes(np.random.default_rng(2), (40, 20))
    np.testing.assert_array_equal(Gemm(SPEC, limited(device, monkeypatch, 96))(a), a.astype(np.int32) @ SPEC.b)


def test_less_than_a_warp_is_a_clear_error(device, monkeypatch):
    with pytest.raises(DeviceError, match="'gemm' in groups of up to 16 work-items; expected 128"):
        Gemm(SPEC, limited(device, monkeypatch, 16))


@pytest.mark.parametrize(("platform", "limit"), [(NVIDIA, 1024), ("ARM Platform", 256)])
def test_the_kernels_own_limit_counts_except_on_nvidia(platform, limit):
    kernel = SimpleNamespace(get_work_group_info=lambda what, handle: 256)
    handle = SimpleNamespace(platform=SimpleNamespace(name=platform), max_work_group_size=1024)
    assert device_module.largest_group(kernel, handle) == limit

import contextlib
import json

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qlstm import wire
from qlstm.api.codec import encode_reply
from qlstm.errors import QlstmError


@pytest.mark.parametrize("dtype", wire.DTYPES)
def test_binary_tensors_are_little_endian_and_row_major(dtype):
    array = np.arange(6).reshape(3, 2).astype(np.dtype(dtype).newbyteorder(">")).T
    body = wire.encode_body({"input": array}, wire.MSGPACK)
    data = np.array([0, 2, 4, 1, 3, 5], wire.DTYPES[dtype]).tobytes()
    assert msgpack.unpackb(body) == {"input": {"dtype": dtype, "shape": [2, 3], "data": data}}
    np.testing.assert_array_equal(wire.decode_body(body, wire.MSGPACK)["input"], array)


def test_a_split_body_is_the_same_body():
    fields = {"output": np.arange(6, dtype=np.float32).reshape(2, 3), "step": 4}
    whole = wire.encode_body(fields, wire.MSGPACK)
    assert msgpack.unpackb(b"".join(wire.split_msgpack_body(fields, "output"))) == msgpack.unpackb(whole)


def test_json_carries_float32_exactly():
    values = np.random.default_rng(0).integers(0, 2**32, 20_000, np.uint32).view(np.float32)
    values = values[np.isfinite(values)]
    decoded = wire.decode_body(wire.encode_body({"output": values}, wire.JSON), wire.JSON)["output"]
    assert decoded.tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "int16", "int32"])
def test_a_replys_json_has_exactly_the_arrays_values(dtype):
    values = np.random.default_rng(0).integers(0, 256, 24_000, np.uint8).view(dtype)
    values = np.nan_to_num(values, posinf=0, neginf=0).reshape(-1, 6)
    fields = {"output": values, "outputs": {"é": values[:, 1:3]}, "step": 2**63 - 1}
    assert json.loads(encode_reply(fields, wire.JSON)) == json.loads(wire.encode_body(fields, wire.JSON))


@pytest.mark.parametrize("media_type", [wire.JSON, wire.MSGPACK])
def test_lists_of_whole_numbers_are_real_values(media_type):
    assert wire.decode_body(wire.encode_body({"input": [[1, 2]]}, media_type), media_type)["input"].dtype == np.float32


@pytest.mark.parametrize("media_type", [wire.JSON, wire.MSGPACK])
@pytest.mark.parametrize("values", [[0] * 200, [[0] * 20] * 20, [[]] * 90 + [[[]] * 90]], ids=["flat", "rows", "empty"])
def test_the_number_of_values_is_limited(media_type, values):
    with pytest.raises(wire.TooManyValues):
        wire.decode_body(wire.encode_body({"input": values}, media_type), media_type, 100)


def test_a_binary_tensor_is_one_value():
    body = wire.encode_body({"input": np.zeros(1000, np.int8)}, wire.MSGPACK)
    assert wire.decode_body(body, wire.MSGPACK, 100)["input"].shape == (1000,)


SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.sampled_from(["int8", ""])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"dtype": inner, "shape": inner, "data": inner}),
)
TENSORS = st.fixed_dictionaries({"dtype": st.just("int8") | VALUES, "shape": VALUES, "data": st.binary(max_size=3)})
BODIES = st.one_of(
    st.tuples(st.binary(), st.sampled_from([wire.JSON, wire.MSGPACK])),
    st.tuples(VALUES.map(lambda value: json.dumps({"input": value}).encode()), st.just(wire.JSON)),
    st.tuples((VALUES | TENSORS).map(lambda value: msgpack.packb({"input": value})), st.just(wire.MSGPACK)),
)


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(BODIES, st.sampled_from([None, 8]))
def test_any_body_is_read_or_cleanly_refused(body, max_values):
    with contextlib.suppress(QlstmError):
        fields = wire.decode_body(*body, max_values)
        assert isinstance(fields.get("input", np.empty(0)), np.ndarray)

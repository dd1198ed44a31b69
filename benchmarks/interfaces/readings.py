"""A sensor's readings through a small LSTM: one long sequence, or one step of a fleet."""

import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import qlstm
from benchmarks.interfaces.ways import Setting, Way, command
from benchmarks.onnx_lstm import make_model
from qlstm import wire
from qlstm.model import Array, FloatLstm, read_bundle

NAME, INPUTS, CELLS = "sensor", 11, 48


def write_onnx(path: Path) -> None:
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 4 * CELLS, INPUTS), "r": (1, 4 * CELLS, CELLS), "b": (1, 8 * CELLS)}
    constants = {name: rng.normal(0, 0.15, shape).astype(np.float32) for name, shape in shapes.items()}
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["time", "batch", INPUTS])
    y = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, ["time", 1, "batch", CELLS])
    onnx.save(
        make_model([helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=CELLS)], [x], [y], constants), path
    )


def readings(sessions: int, steps: int) -> Array:
    return np.random.default_rng(1).normal(size=(sessions, steps, INPUTS)).round(3).astype(np.float32)


def conversions(setting: Setting, steps: int) -> Iterator[Way]:
    source, table, bundle = (setting.folder / name for name in (f"{NAME}.onnx", "sample.csv", "new.safetensors"))
    np.savetxt(table, readings(1, steps)[0], "%.3f", ",")
    convert = partial(command, "convert", source, "-o", bundle)
    yield Way("`qlstm convert`", convert, None)
    yield Way("`qlstm convert`, int8", partial(convert, "--precision", "int8", "--calibrate", table), None)


def sequences(setting: Setting, steps: int) -> Iterator[Way]:
    x, client, wait = readings(1, steps), setting.client, setting.loop.run_until_complete
    yield from _stateless(setting, x)

    table, array, written = (setting.folder / name for name in ("log.csv", "log.npy", "out.npy"))
    np.savetxt(table, x[0], "%.3f", ",")
    np.save(array, x[0])
    run = partial(command, "run", setting.bundle(NAME))
    yield Way("`qlstm run`, .npy", partial(run, array, "-o", written), lambda _: np.load(written))
    yield Way("`qlstm run`, CSV", partial(run, table), lambda text: np.loadtxt(io.StringIO(text), delimiter=","))

    with client.session(NAME) as session, client.stream(NAME) as stream:
        yield Way("`Client` session", partial(session.sequence, x[0]))
        yield Way("`Client` stream", partial(stream.step, x[0]))

    async def open_both() -> tuple[qlstm.client.AsyncSession, qlstm.client.AsyncStream]:
        return await setting.async_client.session(NAME), await setting.async_client.stream(NAME)

    async_session, async_stream = wait(open_both())
    yield Way("`AsyncClient` session", lambda: wait(async_session.sequence(x[0])))
    yield Way("`AsyncClient` stream", lambda: wait(async_stream.step(x[0])))
    wait(async_session.close())
    wait(async_stream.close())


def fleets(setting: Setting, sessions: int) -> Iterator[Way]:
    x, wait = readings(sessions, 1), setting.loop.run_until_complete
    yield from _stateless(setting, x)
    with setting.client.packed(NAME) as packed:
        handles = packed.open(sessions).check().handles
        yield Way("`Client` packed", lambda: packed.step(handles, x[:, 0]).check().output)

    async def open_packed() -> qlstm.client.AsyncPackedStream:
        return await setting.async_client.packed(NAME)

    async_packed = wait(open_packed())
    handles = wait(async_packed.open(sessions)).check().handles
    yield Way("`AsyncClient` packed", lambda: wait(async_packed.step(handles, x[:, 0])).check().output)
    wait(async_packed.close())


def _stateless(setting: Setting, x: Array) -> Iterator[Way]:
    by_time = np.ascontiguousarray(x.swapaxes(0, 1))
    peer = onnxruntime.InferenceSession(setting.folder / f"{NAME}.onnx")
    yield Way("ONNX Runtime", partial(peer.run, None, {"x": by_time}), lambda y: y[0][:, 0].swapaxes(0, 1))
    del peer  # Its threads spin.
    (layer,) = read_bundle(setting.bundle(NAME)).model.layers
    assert isinstance(layer, FloatLstm)
    yield Way("`LstmLayer`", partial(qlstm.LstmLayer(layer), by_time), lambda y: y[2].swapaxes(0, 1))

    v1, v2 = (partial(setting.post, f"/{version}/models/{NAME}/infer") for version in ("v1", "v2"))
    body = json.dumps({"input": x.astype(float).round(3).tolist()}).encode()
    yield Way("HTTP, JSON", partial(v1, body, wire.JSON), lambda reply: json.loads(reply)["output"])
    body = wire.encode_body({"input": x}, wire.MSGPACK)
    packed = partial(v1, body, wire.MSGPACK)
    yield Way("HTTP, msgpack", packed, lambda reply: wire.decode_body(reply, wire.MSGPACK)["output"])

    tensor = {"name": "input", "shape": x.shape, "datatype": "FP32"}
    body = json.dumps({"inputs": [tensor | {"data": x.astype(float).round(3).ravel().tolist()}]}).encode()
    yield Way("`/v2`, JSON", partial(v2, body, wire.JSON), lambda reply: json.loads(reply)["outputs"][0]["data"])
    fields = {"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]}
    head = json.dumps(fields | {"parameters": {"binary_data_output": True}}).encode()
    binary = partial(
        v2, head + x.tobytes(), "application/octet-stream", {"inference-header-content-length": str(len(head))}
    )
    yield Way("`/v2`, binary", binary, lambda reply: np.frombuffer(reply[-x.nbytes // INPUTS * CELLS :], np.float32))
    yield Way("`Client.infer`", partial(setting.client.infer, NAME, x))

"""Real Triton, from an environment that has `nvidia-pytriton`, serving one of our layers through ONNX Runtime."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qlstm.model import IntegerLstm, gate_names

ONNX_GATES = ("input", "output", "forget", "cell")
START_SECONDS = 180


class Setting(NamedTuple):
    strategy: str = "oldest"
    precision: str = "int8"
    batch: int = 256
    delay_us: int = 0
    instances: int = 1
    threads: int = 1  # ONNX Runtime's

    @property
    def name(self) -> str:
        return "{}-{}-batch{}-delay{}us-instances{}-threads{}".format(*self)


class Server(NamedTuple):
    url: str
    pid: int

    def cpu_seconds(self) -> float:
        """What the process and its children have used so far."""
        ticks = 0
        for path in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                fields = path.read_text().rpartition(")")[2].split()
                if self.pid in (int(path.parent.name), int(fields[1])):
                    ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")


def onnx_model(layer: IntegerLstm, precision: str) -> onnx.ModelProto:
    """One step with the layer's weights, from int8 codes to int8 codes. Gates must share their weight scales."""
    names = [gate_names(gate) for gate in ONNX_GATES]
    w, r, bias = (
        np.concatenate([layer.tensors[getattr(each, part)].values for each in names])[None]
        for part in ("input_weights", "recurrent_weights", "bias")
    )
    w_scale, r_scale = (
        np.float32(layer.tensors[n].scale) for n in (names[0].input_weights, names[0].recurrent_weights)
    )
    constants = {
        "b": np.concatenate([bias * w_scale * layer.input.step, np.zeros_like(bias)], axis=1).astype(np.float32),
        "in_scale": layer.input.step,
        "in_zero": np.int8(layer.input.zero_point),
        "out_scale": layer.output.step,
        "out_zero": np.int8(layer.output.zero_point),
    }
    inputs, outputs, cells = ["x", "w", "r", "b", "", "h", "c"], ["", "new_h", "new_c"], layer.cells
    if precision == "int8":
        constants |= {"w": w.transpose(0, 2, 1), "r": r.transpose(0, 2, 1), "zero": np.zeros(1, np.int8)}
        constants |= {"w_scale": np.array([w_scale]), "r_scale": np.array([r_scale])}
        inputs += ["", "w_scale", "zero", "r_scale", "zero"]
        lstm = helper.make_node("DynamicQuantizeLSTM", inputs, outputs, domain="com.microsoft", hidden_size=cells)
    else:
        constants |= {"w": w * w_scale, "r": r * r_scale}
        lstm = helper.make_node("LSTM", inputs, outputs, hidden_size=cells)

    def value(name: str, kind: int = TensorProto.FLOAT, size: int = cells) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, [1, "batch", size])

    graph = helper.make_graph(
        [
            helper.make_node("DequantizeLinear", ["codes", "in_scale", "in_zero"], ["x"]),
            lstm,
            helper.make_node("QuantizeLinear", ["new_h", "out_scale", "out_zero"], ["output"]),
        ],
        "step",
        [value("codes", TensorProto.INT8, layer.input.size), value("h"), value("c")],
        [value("output", TensorProto.INT8), value("new_h"), value("new_c")],
        [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def configuration(layer: IntegerLstm, setting: Setting, sessions: int) -> str:
    share = -(-sessions // setting.instances)
    if setting.strategy == "oldest":
        batch, strategy = setting.batch, f"max_candidate_sequences: {share}"
    else:
        batch, strategy = share, f"minimum_slot_utilization: {min(setting.batch / share, 1)}"  # A slot a sequence
    return f"""
        backend: "python"
        max_batch_size: {batch}
        input {{ name: "input" data_type: TYPE_INT8 dims: {layer.input.size} }}
        output {{ name: "output" data_type: TYPE_INT8 dims: {layer.output.size} }}
        instance_group {{ kind: KIND_CPU count: {setting.instances} }}
        sequence_batching {{
            max_sequence_idle_microseconds: 60000000
            {setting.strategy} {{ {strategy} max_queue_delay_microseconds: {setting.delay_us} }}
        }}
        parameters {{ key: "threads" value {{ string_value: "{setting.threads}" }} }}
        parameters {{ key: "sessions" value {{ string_value: "{sessions}" }} }}
    """


def write_repository(folder: Path, layer: IntegerLstm, settings: Sequence[Setting], sessions: int) -> None:
    for setting in settings:
        version = folder / setting.name / "1"
        version.mkdir(parents=True)
        onnx.save(onnx_model(layer, setting.precision), version / "lstm.onnx")
        shutil.copy(Path(__file__).with_name("triton_model.py"), version / "model.py")
        (version.parent / "config.pbtxt").write_text(configuration(layer, setting, sessions))


@contextmanager
def triton_server(environment: Path, repository: Path, http_threads: int) -> Iterator[Server]:
    """A Triton that listens on loopback only."""
    [package] = environment.glob("lib/python3.*/site-packages/pytriton")
    python = package.parents[1].name.removeprefix("python")
    backends = repository.with_name("backends")
    shutil.copytree(package / "tritonserver/backends", backends, dirs_exist_ok=True)
    shutil.copy(package / f"tritonserver/python_backend_stubs/{python}/triton_python_backend_stub", backends / "python")
    libraries = [package.with_name("nvidia_pytriton.libs"), (environment / "bin/python").resolve().parents[1] / "lib"]
    variables = {
        "PATH": f"{environment / 'bin'}:{os.environ['PATH']}",  # With NumPy 2, the backend returns empty tensors.
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "OPENBLAS_NUM_THREADS": "1",
    }
    port = free_port()
    command = [
        *(package / "tritonserver/bin/tritonserver", f"--model-repository={repository}"),
        *(f"--backend-directory={backends}", "--http-address=127.0.0.1", f"--http-port={port}"),
        *(f"--http-thread-count={http_threads}", "--allow-grpc=false", "--allow-metrics=false"),
        "--exit-timeout-secs=2",
    ]
    with running(command, port, repository.with_name("triton.log"), variables) as server:
        yield server


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command: Sequence[str | Path], port: int, log: Path, variables: dict[str, str]) -> Iterator[Server]:
    """Runs a server of the Open Inference Protocol, and gives it once it is ready."""
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=os.environ | variables)
    try:
        while not _is_ready(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.2)
        yield Server(url, process.pid)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        process.kill()


def _is_ready(url: str) -> bool:
    try:
        return httpx.get(f"{url}/v2/health/ready", trust_env=False).status_code == 200
    except httpx.TransportError:
        return False

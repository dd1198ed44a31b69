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
from onnx import TensorProto, helper

from benchmarks.onnx_lstm import lstm_node, make_model
from qlstm.model import IntegerLstm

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
    """One step with the layer's weights, from int8 codes to int8 codes."""
    lstm, constants = lstm_node(layer, precision, ["", "new_h", "new_c"])
    for name, signal in (("in", layer.input), ("out", layer.output)):
        constants |= {f"{name}_scale": np.array(signal.step), f"{name}_zero": np.array(signal.zero_point, np.int8)}

    def value(name: str, kind: int = TensorProto.FLOAT, size: int = layer.cells) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, [1, "batch", size])

    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "in_scale", "in_zero"], ["x"]),
        lstm,
        helper.make_node("QuantizeLinear", ["new_h", "out_scale", "out_zero"], ["output"]),
    ]
    inputs = [value("codes", TensorProto.INT8, layer.input.size), value("h"), value("c")]
    return make_model(nodes, inputs, [value("output", TensorProto.INT8), value("new_h"), value("new_c")], constants)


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

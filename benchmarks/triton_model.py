"""The model that Triton's Python backend loads: one ONNX Runtime call for each batch of the sequence batcher.

The state stays in this process, and ids and flags are read from the request, which spares Triton its state and control
tensors. This file runs in Triton's environment.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments):
        parameters = json.loads(arguments["model_config"])["parameters"]
        threads, sessions = (int(parameters[name]["string_value"]) for name in ("threads", "sessions"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The server needs the cores too.
        self.session = onnxruntime.InferenceSession(str(Path(__file__).with_name("lstm.onnx")), options)
        cells = self.session.get_inputs()[1].shape[-1]
        self.h, self.c = np.zeros((2, 1, sessions + 1, cells), np.float32)  # A sequence's id is its row.

    def execute(self, requests):
        rows = np.array([request.correlation_id() for request in requests])
        starting = rows[[bool(each.flags() & backend.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START) for each in requests]]
        self.h[:, starting] = self.c[:, starting] = 0
        codes = np.concatenate([request.inputs()[0].as_numpy() for request in requests])
        feed = {"codes": codes[None], "h": self.h[:, rows], "c": self.c[:, rows]}
        output, self.h[:, rows], self.c[:, rows] = self.session.run(None, feed)
        return [backend.InferenceResponse([backend.Tensor("output", row)]) for row in output[0, :, None]]

"""Health, and what the server and its models are, in the protocol's terms."""

from importlib.metadata import version
from typing import Any

import numpy as np

from qlstm.api.http.endpoint import Call, Reply
from qlstm.api.http.routes import health, readiness
from qlstm.api.v2.schemas import DATATYPE_NAMES
from qlstm.api.v2.tensors import lists_ports
from qlstm.model import Model, Port
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import Conflict, UnknownModel

PLATFORM = "qlstm"
EXTENSIONS = ["sequence", "sequence(string_id)", "binary_tensor_data", "model_configuration"]
_VERSION = version("qlstm-serve")


def named_version(call: Call) -> str | None:
    """Triton's versions count from 1 and programs name that one, so it stands for whichever is served."""
    named = call.path.get("version")
    return None if named == "1" else named


def find_model(call: Call) -> ServedModel:
    try:
        return call.sessions.catalog.find(call.path["name"], named_version(call))
    except Conflict as error:
        raise UnknownModel(f"{error}; name that version, 1 or none", code=error.code) from None


async def v2_live(call: Call) -> Reply:
    """200 while the device works"""
    await health(call)
    return {"live": True}


async def v2_ready(call: Call) -> Reply:
    """200 while the server accepts work"""
    await readiness(call)
    return {"ready": True}


async def v2_server(call: Call) -> Reply:
    """Name the server and the protocol's extensions that it has"""
    return {"name": PLATFORM, "version": _VERSION, "extensions": EXTENSIONS}


async def v2_model_ready(call: Call) -> Reply:
    """200 while this model is served and the server accepts work"""
    served = find_model(call)
    await readiness(call)
    return {"name": served.name, "ready": True}


async def v2_model(call: Call) -> Reply:
    """Describe a model's tensors, in its own types"""
    served = find_model(call)
    tensors = {
        f"{side}s": [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in listed]
        for side, listed in _tensors(served.model).items()
    }
    return {"name": served.name, "versions": [served.version], "platform": PLATFORM, **tensors}


async def v2_config(call: Call) -> Reply:
    """Describe a model as a Triton configuration"""
    served = find_model(call)
    tensors = {
        side: [{"name": name, "data_type": f"TYPE_{datatype}", "dims": shape} for name, datatype, shape in listed]
        for side, listed in _tensors(served.model).items()
    }
    return {
        "name": served.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        **({"parameters": _audio(served.model)} if served.model.gives_audio else {}),
        "max_batch_size": 0,  # To Triton, this says that `dims` has every axis.
        **tensors,
        "sequence_batching": {"oldest": {"max_candidate_sequences": call.sessions.limits.max_sessions}},
    }


def _audio(model: Model) -> dict[str, dict[str, str]]:
    return {"sample_rate": {"string_value": str(model.sample_rate)}, "lag": {"string_value": str(model.lag)}}


def _tensors(model: Model) -> dict[str, list[tuple[str, str, list[int]]]]:
    """The inputs in the model's own type, and the outputs that this gives."""
    own = np.empty(0, model.input.dtype)
    output = model.decode(np.empty(0, model.output.dtype), model.is_real(own))
    inputs, outputs = model.inputs, model.outputs
    if not lists_ports(model):
        inputs = (Port("input", (model.input.size,), model.vocabulary),)
        outputs = (Port("output", (model.output.size,)),)

    def tensor(port: Port, dtype: np.dtype[Any]) -> tuple[str, str, list[int]]:
        return port.name, "INT32" if port.vocabulary else DATATYPE_NAMES[dtype], [-1, -1, *port.shape]

    return {
        "input": [tensor(port, own.dtype) for port in inputs],
        "output": [tensor(port, output.dtype) for port in outputs],
    }

"""Health, and what the server and its models are, in the protocol's terms."""

from importlib.metadata import version

import numpy as np

from qlstm.api.endpoint import Call, Reply
from qlstm.api.routes import health, readiness
from qlstm.api.v2.schemas import DATATYPE_NAMES
from qlstm.model import Model
from qlstm.sessions.catalog import ServedModel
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
        f"{name}s": [{"name": name, "datatype": datatype, "shape": shape}]
        for name, datatype, shape in _tensors(served.model)
    }
    return {"name": served.name, "versions": [served.version], "platform": PLATFORM, **tensors}


async def v2_config(call: Call) -> Reply:
    """Describe a model as a Triton configuration"""
    served = find_model(call)
    tensors = {
        name: [{"name": name, "data_type": f"TYPE_{datatype}", "dims": shape}]
        for name, datatype, shape in _tensors(served.model)
    }
    return {
        "name": served.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": 0,  # To Triton, this says that `dims` has every axis.
        **tensors,
        "sequence_batching": {"oldest": {"max_candidate_sequences": call.sessions.limits.max_sessions}},
    }


def _tensors(model: Model) -> list[tuple[str, str, list[int]]]:
    """The input in the model's own type, and the output that this gives."""
    own = np.empty(0, model.input.dtype)
    output = model.decode(np.empty(0, model.output.dtype), model.is_real(own))
    return [
        ("input", DATATYPE_NAMES[own.dtype], [-1, -1, model.input.size]),
        ("output", DATATYPE_NAMES[output.dtype], [-1, -1, model.output.size]),
    ]

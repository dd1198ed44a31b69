"""Health, and what the server and its models are, in the protocol's terms."""

from importlib.metadata import version as package_version
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, Response

from qlstm.api.engine_client import EngineClient
from qlstm.api.http.messages import WireRequest
from qlstm.api.http.probes import check_accepting, check_ready
from qlstm.api.http.routing import TheService, new_router
from qlstm.api.v2 import schemas
from qlstm.api.v2.schemas import DATATYPE_NAMES
from qlstm.api.v2.tensors import lists_ports
from qlstm.model import Model, Port
from qlstm.sessions.errors import Conflict, UnknownModel
from qlstm.sessions.messages import ModelView

PLATFORM = "qlstm"
EXTENSIONS = ["sequence", "sequence(string_id)", "binary_tensor_data", "model_configuration"]
_VERSION = package_version("qlstm-serve")
MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")

router, probes = new_router(), new_router(public=True)


def named_version(version: str | None) -> str | None:
    """Version "1" means whichever version is served, since programs written for Triton often name it."""
    return None if version == "1" else version


async def find_model(engine: EngineClient, name: str, version: str | None, owner: str) -> ModelView:
    version = named_version(version)
    try:
        return (None if version else engine.current.get(name)) or await engine.find_model(name, version, owner)
    except Conflict as error:
        raise UnknownModel(f"{error}. Version 1 stands for the current one", code=error.code) from None


async def _model_in_path(name: str, request: WireRequest) -> ModelView:
    return await find_model(request.service.engine, name, request.path_params.get("version"), request.owner)


async def _version_in_path(version: str) -> None:
    """Declares the parameter, which `_model_in_path` reads where the path has it."""


_Model = Annotated[ModelView, Depends(_model_in_path)]


@probes.get("/v2/health/live", response_model=schemas.V2Live)
async def v2_live(request: WireRequest, service: TheService) -> Response:
    """200 while the device works"""
    await service.engine.call.health()
    return await request.reply({"live": True})


@probes.get("/v2/health/ready", response_model=schemas.V2Ready)
async def v2_ready(request: WireRequest, service: TheService) -> Response:
    """200 while the server accepts work"""
    await check_ready(service)
    return await request.reply({"ready": True})


@router.get("/v2", response_model=schemas.V2Server)
async def v2_server(request: WireRequest) -> Response:
    """Name the server and the protocol's extensions that it has"""
    return await request.reply({"name": PLATFORM, "version": _VERSION, "extensions": EXTENSIONS})


async def v2_model_ready(served: _Model, request: WireRequest, service: TheService) -> Response:
    """200 while this model is served and the server accepts work"""
    await check_accepting(service)
    return await request.reply({"name": served.name, "ready": True})


async def v2_model(served: _Model, request: WireRequest) -> Response:
    """Describe a model's tensors, in its own types"""
    tensors = {
        f"{side}s": [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in listed]
        for side, listed in _tensors(served.model).items()
    }
    return await request.reply({"name": served.name, "versions": [served.version], "platform": PLATFORM, **tensors})


async def v2_config(served: _Model, request: WireRequest, service: TheService) -> Response:
    """Describe a model as a Triton configuration"""
    tensors = {
        side: [{"name": name, "data_type": f"TYPE_{datatype}", "dims": shape} for name, datatype, shape in listed]
        for side, listed in _tensors(served.model).items()
    }
    config = {
        "name": served.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        **({"parameters": _audio(served.model)} if served.model.gives_audio or served.model.tokens else {}),
        "max_batch_size": 0,  # To Triton, this says that `dims` has every axis.
        **tensors,
        "sequence_batching": {"oldest": {"max_candidate_sequences": service.limits.max_sessions}},
    }
    return await request.reply(config)


for _end, _operation, _reply in (
    ("", v2_model, schemas.V2Model),
    ("/ready", v2_model_ready, schemas.V2ModelReady),
    ("/config", v2_config, schemas.V2Config),
):
    router.get(MODEL_PATHS[0] + _end, response_model=_reply)(_operation)
    router.get(
        MODEL_PATHS[1] + _end,
        response_model=_reply,
        name=f"{_operation.__name__}_of_version",
        dependencies=[Depends(_version_in_path)],
    )(_operation)


def _audio(model: Model) -> dict[str, dict[str, str]]:
    return {"sample_rate": {"string_value": str(model.sample_rate)}, "lag": {"string_value": str(model.lag)}}


def _tensors(model: Model) -> dict[str, list[tuple[str, str, list[int]]]]:
    """Lists the inputs and the outputs, in the model's own types."""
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

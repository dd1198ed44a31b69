"""The `/v1` routes that describe models, and read a file as a model's input."""

from functools import partial
from typing import Annotated, Any

from fastapi import Query, Response

from qlstm.api import schemas
from qlstm.api.codec import Raw, encode_reply
from qlstm.api.http.messages import RawResponse, WireRequest, reply_type
from qlstm.api.http.routing import TheService, bytes_content, new_router
from qlstm.api.http.steps import JSON_NUMBER_BYTES
from qlstm.files import Inputs, checked_steps, parse_csv, split_columns
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.messages import ModelView

_MAX_CSV_BYTES = 1 << 20

router = new_router()


@router.get("/v1/models", response_model=schemas.ModelsReply)
async def list_models(request: WireRequest, service: TheService) -> Response:
    """List the served models, and the files in the folder that are not served"""
    broken, building, stray = await service.engine.call.list_unserved()
    current = service.engine.current
    return await request.reply(
        {
            "models": [_fields(current[name]) for name in sorted(current)],
            "building": sorted(building),
            "broken": _problems(broken),
            "stray": _problems(stray),
        }
    )


@router.get("/v1/models/{name}", response_model=schemas.ModelReply)
async def get_model(
    name: str, query: Annotated[schemas.VersionQuery, Query()], request: WireRequest, service: TheService
) -> Response:
    """Describe a model: sizes, types, scales, layers, tokens and version"""
    served = await service.engine.find_model(name, query.version, request.owner)
    return await request.reply(_fields(served) | ({"tokens": served.model.tokens} if served.model.tokens else {}))


@router.post(
    "/v1/models/{name}/csv",
    response_model=schemas.CsvReply,
    openapi_extra={"requestBody": {"required": True, **bytes_content("text/csv")}},
)
async def read_csv(
    name: str, query: Annotated[schemas.CsvQuery, Query()], request: WireRequest, service: TheService
) -> Response:
    """Read a CSV file as a model's input [T,I], by the rules of `qlstm run`. Runs nothing"""
    model, codec = (await service.engine.find_model(name, query.version, request.owner)).model, service.codec
    columns, body = split_columns(query.columns), await request.read_bytes()
    if len(body) > _MAX_CSV_BYTES:
        raise OverLimit(f"the file has {len(body)} bytes; expected {_MAX_CSV_BYTES} at most. `qlstm run` reads more")
    in_process = partial(codec.uploads.in_process, request.owner)
    table = await request.while_connected(in_process(parse_csv, body, Inputs.of(model), columns))
    steps = await codec.convert(checked_steps, table.values, model)
    request.hold(steps.size * JSON_NUMBER_BYTES)
    reply, media_type = {"input": steps, "notes": table.notes}, reply_type(request.raw_headers)
    if table.timeline.streams[0][0]:
        reply["newest_first"] = True
    return RawResponse(Raw(await request.while_connected(in_process(encode_reply, reply, media_type)), media_type))


def _problems(errors: dict[str, str]) -> list[dict[str, str]]:
    return [{"name": name, "error": error} for name, error in sorted(errors.items())]


def _fields(served: ModelView) -> dict[str, Any]:
    """Leaves out the text of tokens, which would swell the list of all models."""
    fields = served.model.describe()
    gives_tokens = bool(fields.pop("tokens"))
    return {"name": served.name, "version": served.version, **fields, "gives_tokens": gives_tokens}

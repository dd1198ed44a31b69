"""The OpenAPI description, made from the table of routes."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from qlstm.api.http.endpoint import Action
from qlstm.api.schemas import SESSION_ID_PATTERN, ErrorReply, InferRequest

_REFERENCE = "#/components/schemas/{model}"
_BEARER = {"type": "http", "scheme": "bearer"}
_PATH_PARAMETERS = {"id": {"type": "string", "pattern": SESSION_ID_PATTERN}}


def describe(routes: Mapping[str, Mapping[str, Action]]) -> dict[str, Any]:
    bodies = [body for actions in routes.values() for each in actions.values() for body in (each.request, each.reply)]
    models = dict.fromkeys(body for body in (*bodies, ErrorReply) if isinstance(body, type))
    _, definitions = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "qlstm",
            "summary": "Quantized LSTMs whose sessions keep their state on the device",
            "version": version("qlstm-serve"),
        },
        "paths": {
            path: {method.lower(): _operation(path, action) for method, action in actions.items()}
            for path, actions in sorted(routes.items())
        },
        "components": {"schemas": definitions["$defs"], "securitySchemes": {"key": _BEARER}},
    }


def _operation(path: str, action: Action) -> dict[str, Any]:
    in_path = [
        {"name": name, "in": "path", "required": True, "schema": _PATH_PARAMETERS.get(name, {"type": "string"})}
        for name in re.findall(r"{(\w+)}", path)
    ]
    in_query = [{"name": name, "in": "query", "schema": schema} for name, schema in action.query.items()]
    operation: dict[str, Any] = {
        "operationId": action.handler.__name__ + ("_of_version" if "{version}" in path else ""),
        "summary": action.handler.__doc__,
        "security": [] if action.public else [{"key": []}, {}],  # A server may have no keys.
        "parameters": in_path + in_query,
        "responses": {
            "200": {"description": "Done", "content": _content(action, action.reply)},
            "4XX": {"description": "Refused, and nothing changed", "content": _content(action, ErrorReply)},
            "5XX": {"description": "The server or its device cannot work now", "content": _content(action, ErrorReply)},
        },
    }
    if (request := action.request) is not None:
        required = (
            isinstance(request, str)
            or issubclass(request, InferRequest)
            or any(field.is_required() for field in request.model_fields.values())
        )
        operation["requestBody"] = {"required": required, "content": _content(action, request)}
    return operation


def _content(action: Action, body: type[BaseModel] | str) -> dict[str, Any]:
    if isinstance(body, str):
        return {body: {"schema": {"type": "string", "format": "binary"}}}
    schema = {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}
    return dict.fromkeys(action.media_types, schema)

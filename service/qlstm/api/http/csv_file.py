"""The route that reads a CSV file for the console."""

from qlstm import wire
from qlstm.api.codec import Raw
from qlstm.api.http.endpoint import Call, Reply
from qlstm.api.http.query import Query
from qlstm.files import checked_steps, parse_csv, split_columns, takes_samples
from qlstm.sessions.errors import OverLimit

QUERY = {"version": {"type": "string"}, "columns": {"type": "string"}}
_MAX_BYTES = 1 << 20
_REPLY_BYTES_A_VALUE = 24


async def read_csv(call: Call) -> Reply:
    """Read a CSV file as a model's input [T,I], by the rules of `qlstm run`. Runs nothing"""
    query, codec = Query(call, *QUERY), call.service.codec
    model = call.sessions.catalog.find(call.path["name"], query.text("version")).model
    columns = split_columns(query.text("columns"))
    body = await call.body()
    if len(body) > _MAX_BYTES:
        raise OverLimit(f"the file has {len(body)} bytes; expected {_MAX_BYTES} at most. `qlstm run` reads more")
    table = await codec.in_process(parse_csv, body, model.input.size, takes_samples(model), columns)
    steps = await codec.convert(checked_steps, table.values, model)
    call.hold(steps.size * _REPLY_BYTES_A_VALUE)
    reply = {"input": steps, "notes": table.notes}
    return Raw(await codec.in_process(wire.encode_body, reply, call.reply_type), call.reply_type)

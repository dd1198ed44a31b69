"""The fields of requests and replies. Requests are checked against these, and OpenAPI is made from them."""

import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, WithJsonSchema

from qlstm.errors import InvalidInput
from qlstm.sessions.limits import MAX_TTL
from qlstm.wire import DTYPES, MAX_AXES, MAX_NAMED_AXES

SESSION_ID_PATTERN = r"^[A-Za-z0-9_-][A-Za-z0-9_.:@+=~-]{0,127}$"
SESSION_ID = re.compile(SESSION_ID_PATTERN)
SESSION_ID_RULE = "1 to 128 letters, digits or _-.:@+=~, starting with a letter, a digit, _ or -"
MAX_STEP = 2**62
MAX_TOKEN = 2**53 - 1  # The largest integer that JavaScript holds exactly
PAGE = 1000  # Sessions that one request lists, deletes or names in a move


def _tensor_schema(axes: int) -> dict[str, Any]:
    forms: list[dict[str, Any]] = []
    nested: dict[str, Any] = {"type": "number"}
    for _ in range(axes):
        nested = {"type": "array", "items": nested}
        forms.append(nested)
    binary = {
        "type": "object",
        "description": "msgpack only",
        "required": ["dtype", "shape", "data"],
        "additionalProperties": False,
        "properties": {
            "dtype": {"enum": list(DTYPES)},
            "shape": {"type": "array", "items": {"type": "integer", "minimum": 1}, "maxItems": axes},
            "data": {"type": "string", "format": "binary", "description": "Row-major and little-endian"},
        },
    }
    return {"anyOf": [*forms, binary]}


# The wire format has already checked a tensor and made it an array.
Tensor = Annotated[Any, WithJsonSchema(_tensor_schema(MAX_AXES))]
NamedTensors = dict[str, Annotated[Any, WithJsonSchema(_tensor_schema(MAX_NAMED_AXES))]]
OutputType = Annotated[
    Literal["float32", "float16", "int16"] | None,
    Field(description="int16 is PCM, from a model that gives audio. Token ids are always int32"),
]
SampleRate = Annotated[
    int | None, Field(ge=1, le=2**31, description="Of the audio sent. Refused unless it is the model's")
]
SessionId = Annotated[str, Field(pattern=SESSION_ID_PATTERN, description=SESSION_ID_RULE)]
StartStep = Annotated[
    int | None, Field(ge=0, le=MAX_STEP, description="The step that the request starts from. Makes it safe to repeat.")
]
Token = Annotated[
    int, Field(ge=0, le=MAX_TOKEN, description="From the session's opening. With another, it is unknown. 0 is none.")
]
Ttl = Annotated[
    int | None, Field(ge=1, le=MAX_TTL, description="Seconds without a change after which a new session expires")
]


class Request(BaseModel):
    # An unknown field is refused: a misspelt `step` would silently make retries unsafe.
    model_config = ConfigDict(strict=True, extra="forbid")


class CreateRequest(Request):
    model: str
    version: str | None = Field(None, description="The current version, or one that you have a session of")
    ttl: Ttl = None


class InferRequest(Request):
    model_config = ConfigDict(json_schema_extra={"oneOf": [{"required": ["input"]}, {"required": ["inputs"]}]})

    input: Tensor = Field(None, description="All ports, flattened, one after another")
    inputs: NamedTensors | None = Field(None, description="By port name, in place of `input`")
    sample_rate: SampleRate = None
    output_dtype: OutputType = None
    by_name: bool | None = Field(
        None, description="Whether the reply has `outputs`. By default it has, for `inputs` or several output ports"
    )


class AdvanceRequest(InferRequest):
    step: StartStep = None
    token: Token | None = None


class ResetRequest(Request):
    step: StartStep = None
    token: Token | None = None


class ForkRequest(Request):
    id: SessionId | None = Field(None, description="The child's id. By default the server chooses one.")
    step: StartStep = None
    token: Token | None = None


class DeleteRequest(Request):
    ids: list[SessionId] = Field(max_length=PAGE)
    tokens: list[Token] | None = Field(None, max_length=PAGE, description="One for each id")


class MoveRequest(Request):
    model: str
    version: str | None = Field(None, description="Where they go. By default, to the current version")
    ids: list[SessionId] | None = Field(None, max_length=PAGE, description="By default, all your sessions of the model")
    real_values: bool = Field(False, description="No client sends codes, so the versions' scales may differ")


class QueryParameters(BaseModel):
    # An unknown name is refused: a misspelt `token` would silently guard nothing.
    model_config = ConfigDict(extra="forbid")


class TokenQuery(QueryParameters):
    token: Token = 0


class ImportQuery(TokenQuery):
    step: StartStep = None


class PageQuery(QueryParameters):
    after: str = Field("", pattern=f"^$|{SESSION_ID_PATTERN}", description="The `next` of the page before")
    limit: int = Field(PAGE, ge=1, le=PAGE)


class VersionQuery(QueryParameters):
    version: str | None = None


class CsvQuery(VersionQuery):
    columns: str | None = Field(None, description="Names, or numbers from 1, with commas between them")


class SessionReply(BaseModel):
    id: str
    model: str
    version: str
    step: int
    token: int = Field(description="Tells this session from earlier and later ones with its id")
    steps_lost: bool = Field(False, description="Present if a client may have seen steps that the session lacks")


class DamagedReply(BaseModel):
    id: str
    damaged: Literal[True]


class ClosedReply(RootModel[SessionReply | DamagedReply]):
    pass


class ListedSession(BaseModel):
    id: str
    model: str | None
    version: str | None
    step: int | None = Field(description="As last saved")
    token: int
    expires_at: float | None = Field(description="In seconds since 1970, unless it changes before then")
    damaged: bool = Field(description="If so, it can only be deleted, and the fields that it lacks are null")


class SessionsReply(BaseModel):
    sessions: list[ListedSession]
    next: str | None = Field(description="The `after` of the next page, or null at the end")


class DeleteReply(BaseModel):
    deleted: list[str]


class MoveReply(BaseModel):
    version: str
    moved: int = Field(description="Those that ran this version already are not counted")
    missing: list[str] = Field(description="The ids that are no session of this model, or a damaged one")


class InferReply(BaseModel):
    output: Tensor
    outputs: NamedTensors | None = Field(None, description="The same values by port name: see `by_name`")
    clipped: int = Field(0, description="Present if values were clipped to the model's calibrated range")


class AdvanceReply(InferReply):
    step: int = Field(description="The step that the session has reached")


class LayerCells(BaseModel):
    layer: int = Field(description="The index of an LSTM in the model's `layers`")
    cell_state: list[float]


class CellsReply(BaseModel):
    layers: list[LayerCells]


class CsvReply(BaseModel):
    input: Tensor
    notes: list[str]
    newest_first: bool = Field(False, description="The file's rows are in the reverse order of `input`")


class SignalReply(BaseModel):
    size: int
    dtype: str
    scale: float | None = Field(description="A code q means scale * (q - zero_point)")
    zero_point: int


class PortReply(BaseModel):
    name: str
    shape: list[int] = Field(description="Of one step")
    vocabulary: int | None = Field(description="Of a port that takes token ids")


class ListedModel(BaseModel):
    name: str
    version: str
    input: SignalReply
    output: SignalReply
    inputs: list[PortReply]
    outputs: list[PortReply]
    gives_audio: bool
    gives_tokens: bool = Field(description="Whether it is a speech recogniser, whose output is int32 token ids")
    lag: int = Field(description="The samples by which audio or token output is behind the input")
    sample_rate: int | None = Field(description="Of an audio model, in samples a second")
    vocabulary: int | None = Field(description="Of a model that takes token ids, which run from 0 to one below it")
    state_bytes: int
    layers: list[dict[str, Any]]


class ModelReply(ListedModel):
    tokens: list[str] = Field([], description="Present for a recogniser: the text of each id. 0 is the blank")


class BrokenModel(BaseModel):
    name: str
    error: str


class ModelsReply(BaseModel):
    models: list[ListedModel]
    building: list[str] = Field(description="New or replaced bundles whose kernels are being built")
    broken: list[BrokenModel] = Field(description="Bundles that could not be loaded. An older version may still serve")
    stray: list[BrokenModel] = Field(description="Files in the folder, such as an .onnx, that must be converted first")


class HealthReply(BaseModel):
    status: str
    device: str
    kernels: str


class ErrorReply(BaseModel):
    error: str = Field(description="What is wrong and what was expected")
    code: str = Field(description="A stable name for the kind of error")
    step: int | None = Field(None, description="The session's step, where the request named another")


R = TypeVar("R", bound=Request)


class HasInput(Protocol):
    @property
    def input(self) -> object: ...

    @property
    def inputs(self) -> object: ...


def check_one_input(request: HasInput) -> None:
    if request.input is None and request.inputs is None:
        raise InvalidInput("the body has no field 'input'; expected that or 'inputs'", code="invalid_field")
    if request.input is not None and request.inputs is not None:
        raise InvalidInput("the body has both 'input' and 'inputs'; expected one of them", code="invalid_field")


def check_fields(schema: type[R], fields: dict[str, Any]) -> R:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
    name = str(problem["loc"][0])[:40] if problem["loc"] else "?"
    if problem["type"] == "missing":
        raise InvalidInput(f"the body has no field {name!r}, which is required", code="invalid_field")
    if name not in schema.model_fields:
        raise unknown_field(name, schema.model_fields)
    is_id = problem["type"] == "string_pattern_mismatch"
    raise invalid_field(name, problem["msg"].replace("Input should be", "expected"), is_id=is_id)


def unknown_field(name: str, known: Iterable[str]) -> InvalidInput:
    message = f"the body has an unknown field {name!r}; expected only {', '.join(known)}"
    return InvalidInput(message, code="invalid_field")


def invalid_field(name: str, problem: str, *, is_id: bool) -> InvalidInput:
    found = f"is no valid session id; expected {SESSION_ID_RULE}" if is_id else f"is invalid: {problem}"
    return InvalidInput(f"field {name!r} {found}", code="invalid_field")

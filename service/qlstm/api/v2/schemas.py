"""The protocol's JSON objects. Requests are checked against these, and OpenAPI is made from them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

from qlstm.api.schemas import OutputType, Request, SampleRate, StartStep, Token
from qlstm.model.model import MAX_PORTS
from qlstm.wire import DTYPES, MAX_NAMED_AXES

DATATYPES = {name.upper().replace("FLOAT", "FP"): dtype for name, dtype in DTYPES.items()}
DATATYPE_NAMES = {dtype: name for name, dtype in DATATYPES.items()}

Data = Annotated[Any, WithJsonSchema({"type": "array", "description": "Numbers in row-major order, flat or nested"})]
RequestId = Annotated[str | None, Field(max_length=1024, description="Repeated in the reply")]
SequenceId = Annotated[int, Field(ge=0, lt=2**64)] | Annotated[str, Field(max_length=128)]

UNSERVED = "unserved_parameter"
_REFUSED_ON_A_TENSOR = {
    "shared_memory_region": "expected the tensor in the body",
    "classification": "expected 0, for the output itself",
    **dict.fromkeys(("sequence_id", "sequence_start", "sequence_end"), "expected it in the request's own parameters"),
}


class OpenParameters(Request):
    """The protocol lets a client send any parameter. Only those that would change the answer are refused."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Generated clients write null for what is not set."""
        if not isinstance(given, dict):
            return {} if given is None else given
        return {name: value for name, value in given.items() if value is not None}


class TensorParameters(OpenParameters):
    @model_validator(mode="before")
    @classmethod
    def _refuse_unserved(cls, given: object) -> object:
        for name, remedy in _REFUSED_ON_A_TENSOR.items():
            if isinstance(given, dict) and given.get(name):
                raise PydanticCustomError(UNSERVED, f"{name} is not supported; {remedy}")
        return given


class V2InputParameters(TensorParameters):
    binary_data_size: int | None = Field(None, ge=0, description="The bytes that follow the JSON, in place of `data`")


class V2Input(Request):
    name: str = Field(description="A port's, or `input` for all ports", examples=["input"])
    datatype: str = Field(json_schema_extra={"enum": list(DATATYPES)})
    shape: list[Annotated[int, Field(gt=0, lt=2**31)]] = Field(min_length=1, max_length=MAX_NAMED_AXES)
    parameters: V2InputParameters | None = None
    data: Data = None


class V2OutputParameters(TensorParameters):
    binary_data: bool | None = None


class V2RequestedOutput(Request):
    name: str = Field(description="A port's, or `output` for all ports", examples=["output"])
    parameters: V2OutputParameters | None = None


class V2Parameters(OpenParameters):
    sequence_id: SequenceId = Field(default=0, description='0 and "" mean none: the input runs from a fresh state')
    sequence_start: bool = False
    sequence_end: bool = False
    binary_data_output: bool = False
    step: StartStep = None
    token: Token | None = None
    sample_rate: SampleRate = None
    output_dtype: OutputType = None


class V2InferRequest(Request):
    id: RequestId = None
    model_name: str | None = Field(None, description="KServe's client sends it. The path decides")
    model_version: str | None = Field(None, description="The path decides")
    parameters: V2Parameters = V2Parameters()
    inputs: list[V2Input] = Field(min_length=1, max_length=MAX_PORTS)
    outputs: list[V2RequestedOutput] | None = Field(None, max_length=MAX_PORTS)


class V2Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]


class V2Output(V2Tensor):
    parameters: V2InputParameters | None = None
    data: Data = None


class V2ReplyParameters(BaseModel):
    """Only a sequence's reply has the fields other than `clipped`."""

    sequence_id: SequenceId | None = None
    sequence_start: bool | None = None
    sequence_end: bool | None = None
    step: int | None = Field(None, description="The step that the sequence has reached")
    token: int | None = Field(None, description="Tells this sequence from earlier and later ones with its id")
    session: str | None = Field(None, description="The sequence's id under /v1/sessions")
    clipped: int = Field(0, description="Present if values were clipped to the model's calibrated range")


class V2InferReply(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: V2ReplyParameters | None = None
    outputs: list[V2Output]


class V2Server(BaseModel):
    name: str
    version: str
    extensions: list[str]


class V2Live(BaseModel):
    live: bool


class V2Ready(BaseModel):
    ready: bool


class V2ModelReady(V2Ready):
    name: str


class V2Model(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[V2Tensor]
    outputs: list[V2Tensor]


class V2ConfigTensor(BaseModel):
    name: str
    data_type: str
    dims: list[int]


class V2Config(BaseModel):
    name: str
    platform: str
    backend: str
    parameters: dict[str, Any] | None = Field(None, description="The sample_rate and lag, if it gives audio or ids")
    max_batch_size: int
    input: list[V2ConfigTensor]
    output: list[V2ConfigTensor]
    sequence_batching: dict[str, Any]

"""What a caller asks of /v1/audio, in its URL."""

from collections import Counter
from typing import Annotated, Literal
from urllib.parse import parse_qsl

from pydantic import BeforeValidator, Field, ValidationError

from qlstm.api.schemas import QueryParameters
from qlstm.errors import InvalidInput
from qlstm.model.turns import MIN_SPEECH, THRESHOLD

MOST_CHANNELS = 8

Strength = Annotated[float, Field(ge=0, le=1, description="From 0, the input, to 1, the filter's output")]
_Seconds = Annotated[float, Field(ge=0, le=3600)]


class AudioQuery(QueryParameters):
    filter: str | None = Field(None, description="A model that gives audio")
    detect: str | None = Field(None, description="A model that gives the probability of speech")
    transcribe: str | None = Field(None, description="A speech recogniser")
    sample_rate: int | None = Field(None, ge=1, le=768_000, description="Of audio that has no header")
    encoding: Annotated[Literal["pcm", "float32", "mulaw", "alaw"], BeforeValidator(str.lower)] = "pcm"
    channels: int = Field(1, ge=1, le=MOST_CHANNELS)
    strength: Strength = 1.0
    threshold: float = Field(THRESHOLD, gt=0, le=1, description="The probability from which a window is speech")
    min_speech: _Seconds = MIN_SPEECH
    min_silence: _Seconds | None = Field(None, description="By default 0.5 for a turn, and 1.2 for an utterance")
    probabilities: bool = Field(False, description="Whether to give each of the detector's values too")


def parse_query(text: bytes, *, needs_rate: bool) -> AudioQuery:
    pairs = parse_qsl(text.decode(errors="replace"), keep_blank_values=True)
    if len(given := dict(pairs)) < len(pairs):
        ((twice, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInput(f"the query has {twice[:40]!r} twice; expected it once", code="invalid_field")
    try:
        query = AudioQuery.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])[:40]
        message = f"{name} is {str(problem['input'])[:40]!r}; {problem['msg'].replace('Input should be', 'expected')}"
        if problem["type"] == "extra_forbidden":
            message = f"the query has an unknown parameter {name!r}; expected only {', '.join(AudioQuery.model_fields)}"
        raise InvalidInput(message, code="invalid_field") from None
    if query.filter is None and query.detect is None and query.transcribe is None:
        raise InvalidInput("the query names no model; expected filter, detect or transcribe", code="invalid_field")
    if needs_rate and query.sample_rate is None:
        message = "the query has no sample_rate; expected that of the audio, since a wrong guess would pass unnoticed"
        raise InvalidInput(message, code="invalid_field")
    return query

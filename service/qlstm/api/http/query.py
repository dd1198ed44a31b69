"""A request's query parameters."""

import re
from urllib.parse import parse_qsl

from qlstm.api.http.endpoint import Call
from qlstm.errors import InvalidInput


class Query:
    """Refuses names that the route does not take: a misspelt `token` would silently guard nothing."""

    def __init__(self, call: Call, *names: str) -> None:
        self._found = dict(parse_qsl(call.scope["query_string"].decode("latin-1"), keep_blank_values=True))
        if unknown := self._found.keys() - set(names):
            message = f"the query has an unknown parameter {min(unknown)[:40]!r}; expected only {', '.join(names)}"
            raise InvalidInput(message, code="invalid_field")

    def text(self, name: str) -> str | None:
        return self._found.get(name)

    def number(self, name: str, least: int, most: int) -> int | None:
        if (text := self._found.get(name)) is None:
            return None
        if not re.fullmatch(r"[0-9]{1,19}", text) or not least <= int(text) <= most:
            message = f"{name} is {text[:40]!r}; expected a whole number from {least} to {most}"
            raise InvalidInput(message, code="invalid_field")
        return int(text)

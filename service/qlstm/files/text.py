"""A recogniser's ids as lines of text, one for each utterance."""

import sys
from contextlib import nullcontext
from pathlib import Path

from qlstm.model import Array, Model
from qlstm.model.transcript import Transcript, in_order
from qlstm.model.turns import Event


def is_text(path: Path | None, model: Model) -> bool:
    """None is standard output."""
    return bool(model.tokens) and (path is None or path.suffix.lower() == ".txt")


class Lines:
    """They wait for `finish`, unless they are printed `at_once`. A `name` starts each line."""

    def __init__(self, model: Model, path: Path | None, name: str | None = None, *, at_once: bool = False) -> None:
        self._model, self._path, self._name, self._at_once = model, path, name, at_once and path is None
        self._transcripts: list[Transcript] = []
        self._finals: list[Event] = []

    def add(self, ids: Array) -> None:
        """Takes [channels, steps, frames]."""
        self._transcripts = self._transcripts or Transcript.for_channels(self._model, len(ids))
        for transcript, row in zip(self._transcripts, ids, strict=True):
            self._finals += transcript.add(row.ravel().tolist())
        if self._at_once:
            self._write()

    def finish(self) -> str:
        """Says what it wrote."""
        self._finals += [event for transcript in self._transcripts for event in transcript.finish()]
        count = len(self._finals)
        self._write()
        return f"{count:,} utterance{'s' * (count != 1)}"

    def _write(self) -> None:
        with self._path.open("w", encoding="utf-8") if self._path else nullcontext(sys.stdout) as file:
            for event in in_order(self._finals):
                channel = f"channel {event['channel']}" if "channel" in event else None
                print(*filter(None, (self._name, channel, event["text"])), sep=": ", file=file, flush=True)
        self._finals.clear()

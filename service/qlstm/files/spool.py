"""A recording's output waits on disk until all of the recording has been read, and is then written in its form."""

import csv
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np

from qlstm.files.outputs import write_audio, write_csv, write_ports
from qlstm.files.sound import Decoder
from qlstm.model import Array, Model
from qlstm.model.turns import Turns

_VALUES_AT_ONCE = 1 << 16


class Spool:
    def __init__(self, file: IO[bytes], model: Model) -> None:
        self._file, self._model = file, model
        self._steps, self._streams = 0, 1
        self._dtype = np.dtype("<i4" if model.tokens else "<f4")

    def add(self, output: Array) -> None:
        """Takes [streams, steps, outputs] of float32, or of a recogniser's int32."""
        self._streams, self._steps = len(output), self._steps + output.shape[1]
        self._file.write(output.transpose(1, 0, 2).tobytes())

    def write(self, path: Path | None, like: Decoder) -> str:
        """Says what it wrote. None is standard output."""
        suffix, shape = path.suffix.lower() if path else ".csv", (self._steps, self._model.output.size)
        if path and suffix == ".wav":
            channels = self._streams * len(self._model.outputs)
            write_audio(path, self._blocks(), self._model, channels, like.length, like.rate, like.wide)
            return f"{like.length:,} samples at {like.rate:,} Hz"
        if path and suffix == ".npz":
            self._file.flush()
            write_ports(path, np.memmap(self._file, self._dtype, "r", shape=shape), self._model)
            return ", ".join(self._model.output_slices)
        if path and suffix == ".npy":
            with path.open("wb") as binary:
                header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(binary, header)
                binary.writelines(block.tobytes() for block in self._blocks())
        else:
            with path.open("w", encoding="utf-8") if path else nullcontext(sys.stdout) as text:
                for block in self._blocks():
                    write_csv(text, block)
        return f"{self._dtype} {list(shape)}"

    def write_segments(self, path: Path | None, like: Decoder, name: str | None) -> str:
        """Speech on any channel counts, as in a call. A `name` starts each row, and leaves out the header."""
        turns = Turns(self._model.input.size / (self._model.sample_rate or 1))
        for block in self._blocks():
            for probability in block.max(axis=1).tolist():
                turns.add(probability)
        turns.finish(like.length / like.rate)
        times = [event["time"] for event in turns.events]
        rows = list(zip(times[::2], times[1::2], strict=True))
        with path.open("w", encoding="utf-8") if path else nullcontext(sys.stdout) as text:
            table = csv.writer(text, lineterminator="\n")
            table.writerows([(name, *row) for row in rows] if name else [("start", "end"), *rows])
        return f"{len(rows):,} segment{'s' * (len(rows) != 1)}"

    def _blocks(self) -> Iterator[Array]:
        """Each is [steps, streams * outputs]."""
        width = self._streams * self._model.output.size
        self._file.seek(0)
        while data := self._file.read(4 * width * max(1, _VALUES_AT_ONCE // width)):
            yield np.frombuffer(data, self._dtype).reshape(-1, width)

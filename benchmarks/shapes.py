"""The shapes that are measured, and their names on the command line."""

from __future__ import annotations

import re
from typing import NamedTuple

POOL_ROWS = 16_384


class Layer(NamedTuple):
    inputs: int
    cells: int
    projection: int = 0

    @classmethod
    def parse(cls, text: str) -> Layer:
        if not re.fullmatch(r"[1-9]\d*(/[1-9]\d*){1,2}", text):
            raise ValueError(f"found layer {text!r}, expected INPUTS/CELLS[/PROJECTION], such as 128/128")
        return cls(*map(int, text.split("/")))

    @property
    def outputs(self) -> int:
        return self.projection or self.cells

    def __str__(self) -> str:
        return "/".join(str(size) for size in self if size)


class Load(NamedTuple):
    sessions: int
    steps: int

    @classmethod
    def parse(cls, text: str) -> Load:
        if not re.fullmatch(r"[1-9]\d*x[1-9]\d*", text):
            raise ValueError(f"found load {text!r}, expected SESSIONSxSTEPS, such as 256x1")
        return cls(*map(int, text.split("x")))

    def __str__(self) -> str:
        return f"{self.sessions} x {self.steps}"


LAYERS = ["128/128", "512/512", "640/2048/640"]
LOADS = ["1x1", "256x1", "4096x1", "1x256", "256x64"]

"""A model's output to a .npy or .csv file."""

from pathlib import Path
from typing import TextIO

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array


def check_output(path: Path | None, dimensions: int) -> None:
    """Refuse a destination before the work is done. None is standard output, which takes CSV."""
    suffix = path.suffix.lower() if path else ".csv"
    if suffix not in (".npy", ".csv"):
        raise InvalidInput(f"the output is {str(path)!r}; expected a name that ends in .npy or .csv")
    if suffix == ".csv" and dimensions > 2:
        raise InvalidInput("the input is [streams, steps, inputs], and CSV holds one stream; expected -o NAME.npy")
    if path and not path.parent.is_dir():
        raise InvalidInput(f"the output's folder {str(path.parent)!r} does not exist; expected one that does")


def write_output(path: str | Path, values: Array) -> None:
    path = Path(path)
    check_output(path, values.ndim)
    if path.suffix.lower() == ".npy":
        with path.open("wb") as binary:
            np.save(binary, values, allow_pickle=False)
    else:
        with path.open("w", encoding="utf-8") as text:
            write_csv(text, values)


def write_csv(file: TextIO, values: Array) -> None:
    """One row for each step. NumPy prints the fewest digits that read back as the same float32."""
    np.savetxt(file, values, fmt="%s", delimiter=",")

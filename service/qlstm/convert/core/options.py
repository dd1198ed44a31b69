"""What a user can say about a file. It imports no format's library, so that `qlstm.convert` can offer it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from numpy.typing import ArrayLike


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `qlstm convert` that say how to read the file."""

    constants: Mapping[str, ArrayLike] = field(default_factory=dict)  # --set
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # --shape
    states: Mapping[str, str] = field(default_factory=dict)  # --state INPUT=OUTPUT
    fresh: Mapping[str, ArrayLike] = field(default_factory=dict)  # --fresh
    other_inputs_are_ports: bool = False  # --state none
    hop: int | None = None
    window: int | Literal["none"] | None = None  # None leaves it to the format's rule

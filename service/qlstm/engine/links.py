"""What both kinds of chain do with their links: join their constants, and write their functions and the calls."""

from collections.abc import Iterable
from itertools import accumulate

import pyopencl as cl

from qlstm.engine.arena import Route
from qlstm.engine.device import Device
from qlstm.engine.families import round_up
from qlstm.engine.operation import Link, Variant
from qlstm.engine.source import linked_source

LINK_SEPARATOR = "; \\\n    NEXT_LINK; \\\n    "


class JoinedConstants:
    """The links' buffers in one, since each argument of a kernel adds to the time of its launch."""

    def __init__(self, device: Device, links: Iterable[Link]) -> None:
        parts = {id(each): each for link in links for each in link.variant.constants}
        *offsets, total = 0, *accumulate(round_up(each.size, 256) for each in parts.values())
        self._offsets, queue = dict(zip(parts, offsets, strict=True)), device.queue()
        self.buffer = device.buffer(queue, total)
        for part, offset in zip(parts.values(), offsets, strict=True):
            cl.enqueue_copy(queue, self.buffer, part, dst_offset=offset, byte_count=part.size)
        queue.finish()

    def offset(self, part: cl.Buffer) -> int:
        return self._offsets[id(part)]


class LinkedProgram:
    """Collects the functions of one chain. Links with the same source share one."""

    def __init__(self, constants: JoinedConstants) -> None:
        self._constants = constants
        self._numbers: dict[str, int] = {}
        self._functions: list[str] = []

    def call(self, variant: Variant, route: Route, *more: int) -> str:
        """The call of a link. The chain's LINK macro gets `more` after the link's two ends."""
        number = self._numbers.setdefault(variant.source, len(self._numbers))
        if number == len(self._functions):
            self._functions.append(linked_source(variant.files, variant.defines, f"_{number}"))
        source = "THE_INPUT" if route.reads is None else f"IN_ARENA({route.reads})"
        result = "THE_OUTPUT" if route.writes is None else f"IN_ARENA({route.writes})"
        arguments = [f"LINK({', '.join([source, result, *map(str, more)])})"]
        arguments += [f"CONSTANTS({self._constants.offset(each)})" for each in variant.constants]
        arguments += ["own_arena"] * variant.uses_arena + ["0"] * (variant.spill_bytes is not None)
        return f"{variant.files[-1]}_{number}({', '.join(arguments)})"

    @property
    def source(self) -> str:
        return "\n".join(self._functions)

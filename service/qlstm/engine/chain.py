"""kernels/chain.cl on the host: joins a small model's kernels into one, for batches of a few steps."""

from collections.abc import Sequence
from itertools import accumulate

import pyopencl as cl

from qlstm.engine.arena import ALIGNMENT, Route
from qlstm.engine.device import Device
from qlstm.engine.families import divide_up, round_up
from qlstm.engine.operation import Launch, Link, Linkable, Variant
from qlstm.engine.source import Defines, linked_source
from qlstm.model import Model

# One group reads all the weights, where a kernel of its own spreads them over the device. It reads so many in the time
# of a launch.
_BYTES_PER_LAUNCH = 700 << 10
_MOST_STEPS = 4  # With more, the steps that run side by side in separate kernels gain more than the launches cost.
_OWN_LOCAL_BYTES = 1024

_RoutedLinks = list[tuple[Link, Route]]


class Chain:
    """`arena_bytes` is what the operations need for a step. `bytes_per_step` adds a copy of the input."""

    def __init__(
        self, device: Device, model: Model, routed: Sequence[tuple[Linkable, Route]], arena_bytes: int
    ) -> None:
        self._device, family = device, device.family
        self.bytes_per_step = arena_bytes + round_up(model.input.nbytes, ALIGNMENT)
        self._defines: Defines = {
            **family.tile_defines(1, family.max_warps),
            "INPUT_BYTES": model.input.nbytes,
            "OUTPUT_BYTES": model.output.nbytes,
            "ARENA_BYTES": self.bytes_per_step,
            "INPUT_PLACE": arena_bytes,
        }
        sizes = sorted({family.block(slots) for slots in family.slot_choices if slots != 2})
        found = {
            (sequence, sessions): links
            for sequence in ((False,) if model.feeds_back else (False, True))
            for sessions in sizes
            if self._pays(links := _links(routed, sessions, sequence), _MOST_STEPS if sequence else 1)
        }
        parts = {id(each): each for links in found.values() for link, _ in links for each in link.variant.constants}
        offsets = [0, *accumulate(round_up(each.size, 256) for each in parts.values())]
        self._offsets = dict(zip(parts, offsets, strict=False))
        self._constants = _joined(device, list(parts.values()), offsets)
        self._variants = {key: self._variant(key[1], links) for key, links in found.items()}
        self.variants = list(self._variants.values())

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        """Nothing, if the separate kernels are quicker."""
        for (sequence, size), variant in self._variants.items():
            groups = divide_up(sessions, size)
            if sequence == (steps > 1) and steps <= _MOST_STEPS and groups <= self._device.info.compute_units:
                return [Launch(variant, groups, writes_runs=True, streams=True)]
        return []

    def _pays(self, links: _RoutedLinks, steps: int) -> bool:
        fits = max(link.local_bytes for link, _ in links) + _OWN_LOCAL_BYTES <= self._device.family.local_bytes
        return fits and steps * sum(link.weight_bytes for link, _ in links) <= (len(links) - 1) * _BYTES_PER_LAUNCH

    def _variant(self, sessions: int, links: _RoutedLinks) -> Variant:
        calls, sources = [], []
        for number, ((variant, *_), (reads, writes, _)) in enumerate(links):
            source = "THE_INPUT" if reads is None else f"IN_ARENA({reads})"
            result = "THE_OUTPUT" if writes is None else f"IN_ARENA({writes})"
            arguments = [
                f"LINK({source}, {result})",
                *(f"CONSTANTS({self._offsets[id(c)]})" for c in variant.constants),
            ]
            arguments += ["own_arena"] * variant.uses_arena + ["0"] * (variant.spill_bytes is not None)
            calls.append(f"{variant.files[-1]}_{number}({', '.join(arguments)})")
            sources.append(linked_source(variant.files, variant.defines, f"_{number}"))
        defines = {
            **self._defines,
            "LINKS": "; \\\n    NEXT_LINK; \\\n    ".join(calls),
            "GROUP_SESSIONS": sessions,
            "WORKSPACE_BYTES": max(link.local_bytes for link, _ in links),
        }
        files, constants = ("bus", "chain"), [self._constants]
        return Variant(self._device, files, defines, constants, uses_arena=True, linked="\n".join(sources))


def _links(routed: Sequence[tuple[Linkable, Route]], sessions: int, sequence: bool) -> _RoutedLinks:
    found: _RoutedLinks = []
    for operation, route in routed:
        links = operation.links(sessions, sequence)
        found += zip(links, route.shared_by(len(links)), strict=True)
    return found


def _joined(device: Device, parts: list[cl.Buffer], offsets: list[int]) -> cl.Buffer:
    """Each buffer among a kernel's arguments adds to the time of its launch."""
    queue = device.queue()
    whole = device.buffer(queue, offsets[-1])
    for part, offset in zip(parts, offsets, strict=False):
        cl.enqueue_copy(queue, whole, part, dst_offset=offset, byte_count=part.size)
    queue.finish()
    return whole

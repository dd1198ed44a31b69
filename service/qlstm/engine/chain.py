"""kernels/chain.cl on the host: joins a small model's kernels into one, for batches of a few steps."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import pyopencl as cl

from qlstm.engine.arena import ALIGNMENT, Route
from qlstm.engine.device import Device
from qlstm.engine.families import divide_up, round_up
from qlstm.engine.operation import COUNT_BYTES, Launch, Launcher, Link, Linkable, Variant
from qlstm.engine.source import Defines, linked_source
from qlstm.model import Model

# One group reads all the weights, where a kernel of its own spreads them over the device. It reads so many in the time
# of a launch.
_BYTES_PER_LAUNCH = 700 << 10
_READING_SESSIONS = 8  # A group takes as long for its weights as for so many sessions.
# Past these, separate kernels gain more by running a sequence's steps side by side than their launches cost.
_MOST_STEPS, _MOST_ROUNDS = 4, 2
_OWN_LOCAL_BYTES = 1024


class _Form(NamedTuple):
    """The links for groups of so many sessions."""

    sessions: int
    links: list[Link]
    routes: list[Route]

    @property
    def local_bytes(self) -> int:
        return max(link.local_bytes for link in self.links)

    def pays(self, device: Device, steps: int) -> bool:
        fits = self.local_bytes + _OWN_LOCAL_BYTES <= device.family.local_bytes
        weight_bytes = steps * sum(link.weight_bytes for link in self.links)
        return fits and weight_bytes <= (len(self.links) - 1) * _BYTES_PER_LAUNCH


def chain_of(
    device: Device,
    model: Model,
    operations: Sequence[Launcher],
    routes: Sequence[Route],
    arena_bytes: int,
    counters: int,
) -> "Chain | None":
    """None if the separate kernels are quicker. `arena_bytes` is what they need for a step."""
    family, linkable = device.family, [each for each in operations if isinstance(each, Linkable)]
    if not family.chains or not 1 < len(linkable) == len(operations):
        return None

    def form(slots: int, sequence: bool) -> _Form:
        linked = [each.links(family.block(slots), sequence) for each in linkable]
        shared = [part for links, route in zip(linked, routes, strict=True) for part in route.shared_by(len(links))]
        return _Form(family.block(slots), [link for links in linked for link in links], shared)

    fewest, *more = family.slot_choices
    for_steps, for_sequences = [form(slots, False) for slots in (fewest, *more[-2:])], form(fewest, True)
    if not all(each.pays(device, 1) for each in for_steps):
        return None
    takes_sequences = not model.feeds_back and for_sequences.pays(device, _MOST_STEPS)
    return Chain(device, model, for_steps, [for_sequences] * takes_sequences, arena_bytes, counters)


class Chain:
    """It takes every batch of single steps, and small ones of a few."""

    def __init__(
        self,
        device: Device,
        model: Model,
        for_steps: list[_Form],
        for_sequences: list[_Form],
        arena_bytes: int,
        counters: int,
    ) -> None:
        self._device, family = device, device.family
        self.bytes_per_step = arena_bytes + round_up(model.input.nbytes, ALIGNMENT)
        self._defines: Defines = {
            **family.tile_defines(1, family.max_warps),
            "INPUT_BYTES": model.input.nbytes,
            "OUTPUT_BYTES": model.output.nbytes,
            "COUNT_BYTES": counters * COUNT_BYTES,
            "ARENA_BYTES": self.bytes_per_step,
            "INPUT_PLACE": arena_bytes,
        }
        links = [link for form in (*for_steps, *for_sequences) for link in form.links]
        parts = {id(each): each for link in links for each in link.variant.constants}
        offsets = [0, *accumulate(round_up(each.size, 256) for each in parts.values())]
        self._offsets = dict(zip(parts, offsets, strict=False))
        self._constants = _joined(device, list(parts.values()), offsets)
        self._for_steps, self._for_sequences = (
            {form.sessions: self._variant(form) for form in forms} for forms in (for_steps, for_sequences)
        )
        self.variants = [*self._for_steps.values(), *self._for_sequences.values()]

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        """Nothing, if the separate kernels are quicker."""

        def rounds(size: int) -> int:
            return divide_up(sessions, size * self._device.info.compute_units)

        variants = self._for_steps if steps == 1 else self._for_sequences
        sizes = [size for size in variants if steps == 1 or (steps <= _MOST_STEPS and rounds(size) <= _MOST_ROUNDS)]
        if not sizes:
            return []
        size = min(sizes, key=lambda size: rounds(size) * (size + _READING_SESSIONS))
        return [Launch(variants[size], divide_up(sessions, size), writes_runs=True, streams=True)]

    def _variant(self, form: _Form) -> Variant:
        calls, sources = [], []
        for number, (link, (reads, writes, _)) in enumerate(zip(form.links, form.routes, strict=True)):
            variant, source = link.variant, "THE_INPUT" if reads is None else f"IN_ARENA({reads})"
            result = "THE_OUTPUT" if writes is None else f"IN_ARENA({writes})"
            arguments = [f"LINK({source}, {result})"]
            arguments += [f"CONSTANTS({self._offsets[id(each)]})" for each in variant.constants]
            arguments += ["own_arena"] * variant.uses_arena + ["0"] * (variant.spill_bytes is not None)
            calls.append(f"{variant.files[-1]}_{number}({', '.join(arguments)})")
            sources.append(linked_source(variant.files, variant.defines, f"_{number}"))
        sizes = {"GROUP_SESSIONS": form.sessions, "WORKSPACE_BYTES": form.local_bytes}
        defines = {**self._defines, **sizes, "LINKS": "; \\\n    NEXT_LINK; \\\n    ".join(calls)}
        files, constants = ("bus", "chain"), [self._constants]
        return Variant(self._device, files, defines, constants, uses_arena=True, linked="\n".join(sources))


def _joined(device: Device, parts: list[cl.Buffer], offsets: list[int]) -> cl.Buffer:
    """Each buffer among a kernel's arguments adds to the time of its launch."""
    queue = device.queue()
    whole = device.buffer(queue, offsets[-1])
    for part, offset in zip(parts, offsets, strict=False):
        cl.enqueue_copy(queue, whole, part, dst_offset=offset, byte_count=part.size)
    queue.finish()
    return whole

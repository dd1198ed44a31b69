"""kernels/chain.cl on the host: joins a small model's kernels into one, for batches of a few steps."""

from collections.abc import Sequence
from typing import NamedTuple

from qlstm.engine.arena import ALIGNMENT, Route
from qlstm.engine.device import Device
from qlstm.engine.families import CHAIN_BYTES, divide_up, round_up
from qlstm.engine.links import LINK_SEPARATOR, JoinedConstants, LinkedProgram
from qlstm.engine.operation import COUNT_BYTES, Launch, Launcher, Link, Linkable, Variant
from qlstm.engine.source import Defines
from qlstm.model import Model

# In a chain one group reads all the weights, which separate kernels would spread over the device. A group reads this
# many bytes in the time that a launch takes.
_BYTES_PER_LAUNCH = 700 << 10
_READING_SESSIONS = 8  # Reading the weights takes a group as long as computing this many sessions.
# Past these, separate kernels gain more by running a sequence's steps side by side than their launches cost.
_MOST_STEPS, _MOST_ROUNDS = 4, 2


class _ChainPlan(NamedTuple):
    """The chain's links for groups that take `sessions` sessions."""

    sessions: int
    links: list[Link]
    routes: list[Route]

    @property
    def local_bytes(self) -> int:
        return max(link.local_bytes for link in self.links)

    def fits(self, device: Device) -> bool:
        return self.local_bytes + CHAIN_BYTES <= device.family.local_bytes

    def pays(self, steps: int) -> bool:
        return steps * sum(link.weight_bytes for link in self.links) <= (len(self.links) - 1) * _BYTES_PER_LAUNCH


def chain_of(
    device: Device,
    model: Model,
    operations: Sequence[Launcher],
    routes: Sequence[Route],
    arena_bytes: int,
    counters: int,
) -> "Chain | None":
    """Returns None if the separate kernels are quicker. `arena_bytes` is what they need for a step."""
    family, linkable = device.family, [each for each in operations if isinstance(each, Linkable)]
    if not family.chains or not 1 < len(linkable) == len(operations):
        return None

    def chain_plan(slots: int, sequence: bool) -> _ChainPlan:
        linked = [each.links(family.block(slots), sequence) for each in linkable]
        shared = [part for links, route in zip(linked, routes, strict=True) for part in route.shared_by(len(links))]
        return _ChainPlan(family.block(slots), [link for links in linked for link in links], shared)

    fewest, *more = family.slot_choices
    for_steps, for_sequences = [chain_plan(slots, False) for slots in (fewest, *more[-2:])], chain_plan(fewest, True)
    for_steps = [each for each in for_steps if each.fits(device) and each.pays(1)]
    if not for_steps:
        return None
    takes_sequences = not model.feeds_back and for_sequences.fits(device) and for_sequences.pays(_MOST_STEPS)
    return Chain(device, model, for_steps, [for_sequences] * takes_sequences, arena_bytes, counters)


class Chain:
    """A chain runs small batches of a few steps. If it has its largest groups, it `takes_all_steps` that are single."""

    def __init__(
        self,
        device: Device,
        model: Model,
        for_steps: list[_ChainPlan],
        for_sequences: list[_ChainPlan],
        arena_bytes: int,
        counters: int,
    ) -> None:
        self._device, family = device, device.family
        self.takes_all_steps = for_steps[-1].sessions == family.block(family.slot_choices[-1])
        self.bytes_per_step = arena_bytes + round_up(model.input.nbytes, ALIGNMENT)
        self._defines: Defines = {
            **family.tile_defines(1, family.max_warps),
            "INPUT_BYTES": model.input.nbytes,
            "OUTPUT_BYTES": model.output.nbytes,
            "COUNT_BYTES": counters * COUNT_BYTES,
            "ARENA_BYTES": self.bytes_per_step,
            "INPUT_PLACE": arena_bytes,
        }
        links = [link for chain_plan in (*for_steps, *for_sequences) for link in chain_plan.links]
        self._constants = JoinedConstants(device, links)
        self._for_steps, self._for_sequences = (
            {chain_plan.sessions: self._variant(chain_plan) for chain_plan in plans}
            for plans in (for_steps, for_sequences)
        )
        self.variants = [*self._for_steps.values(), *self._for_sequences.values()]

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        """Returns no launches if the separate kernels are quicker."""

        def rounds(size: int) -> int:
            return divide_up(sessions, size * self._device.info.compute_units)

        variants = self._for_steps if steps == 1 else self._for_sequences
        most_rounds = sessions if steps == 1 and self.takes_all_steps else _MOST_ROUNDS
        sizes = [size for size in variants if steps <= _MOST_STEPS and rounds(size) <= most_rounds]
        if not sizes:
            return []
        size = min(sizes, key=lambda size: rounds(size) * (size + _READING_SESSIONS))
        return [Launch(variants[size], divide_up(sessions, size), writes_runs=True, streams=True)]

    def _variant(self, chain_plan: _ChainPlan) -> Variant:
        program = LinkedProgram(self._constants)
        calls = [
            program.call(link.variant, route) for link, route in zip(chain_plan.links, chain_plan.routes, strict=True)
        ]
        sizes = {"GROUP_SESSIONS": chain_plan.sessions, "WORKSPACE_BYTES": chain_plan.local_bytes}
        defines = {**self._defines, **sizes, "LINKS": LINK_SEPARATOR.join(calls)}
        files, constants = ("bus", "link", "chain"), [self._constants.buffer]
        return Variant(self._device, files, defines, constants, uses_arena=True, linked=program.source)

"""kernels/team_chain.cl on the host: joins a large model's kernels into one, for single steps of a few sessions."""

from collections.abc import Sequence
from dataclasses import replace

from qlstm.engine.arena import Route
from qlstm.engine.device import Device
from qlstm.engine.families import CHAIN_BYTES, round_up
from qlstm.engine.links import LINK_SEPARATOR, JoinedConstants, LinkedProgram
from qlstm.engine.operation import MAX_EXCHANGES, Launch, Launcher, Link, Linkable, Variant
from qlstm.engine.source import Defines
from qlstm.model import Model

FEWEST_LINKS = 24  # With fewer, a long build saves too few launches.
SIZES = 4, 32, 128, 256  # of batches. Each has its own kernel, which also takes smaller ones.
_MEMORY_SHARE = 1 / 16  # The most of the device's memory that its own copy of the weights may take
_MOST_FETCHING_SESSIONS, _LINKS_AHEAD = 32, 4
_MOST_FETCHED_BYTES = 4 << 20  # by one link. More would be pushed out of the cache before its use.


def team_chain_of(
    device: Device, model: Model, operations: Sequence[Launcher], routes: Sequence[Route]
) -> "TeamChain | None":
    family, linkable = device.family, [each for each in operations if isinstance(each, Linkable)]
    if not (family.chains and family.teams_can_wait and FEWEST_LINKS <= len(linkable) == len(operations)):
        return None
    room, by_size = family.local_bytes - CHAIN_BYTES, {}
    for size in SIZES:
        links = [link for each in linkable if (link := each.team_link(size)) and link.local_bytes <= room]
        if len(links) == len(linkable):
            by_size[size] = links
    if not by_size:
        return None
    copied = sum(each.size for link in by_size[min(by_size)] for each in link.variant.constants)
    return TeamChain(device, model, by_size, routes) if copied <= _MEMORY_SHARE * device.info.memory_bytes else None


class TeamChain:
    def __init__(self, device: Device, model: Model, by_size: dict[int, list[Link]], routes: Sequence[Route]) -> None:
        self._device, self._model, self._routes = device, model, routes
        self._constants = JoinedConstants(device, (link for links in by_size.values() for link in links))
        self._by_size = {size: self._variant(size, links) for size, links in by_size.items()}
        self.variants = list(self._by_size.values())
        self.bytes_per_step = 0

    def plan(self, sessions: int, steps: int, waiting: bool) -> list[Launch]:
        """Returns no launches if the separate kernels must run."""
        variant = next((variant for size, variant in self._by_size.items() if size >= sessions), None)
        if not (variant and waiting and steps == 1):
            return []
        units = self._device.info.compute_units
        return [Launch(variant, units, input_reads=units, relays=variant.marks_end)]

    def _variant(self, sessions: int, links: list[Link]) -> Variant:
        family, program, calls = self._device.family, LinkedProgram(self._constants), []
        # A few sessions mostly wait for weights. So each link fetches an even share of those that come later.
        size = self._constants.buffer.size if sessions <= _MOST_FETCHING_SESSIONS else 0
        share = min(round_up(size // len(links), 128), _MOST_FETCHED_BYTES)
        ends = [0, *(min((index + _LINKS_AHEAD) * share, size) for index in range(len(links)))]
        for index, (link, route) in enumerate(zip(links, self._routes, strict=True)):
            shape = {"TEAM_GROUPS": link.groups, "TEAM_ROWS": link.group_rows}
            own = replace(link.variant, defines={**link.variant.defines, **shape})
            call = program.call(own, route, index * MAX_EXCHANGES)
            fetch = f"FETCH({ends[index]}, {ends[index + 1]}); " * (ends[index] < ends[index + 1])
            calls.append(f"{fetch}IF_AMONG({link.groups * link.group_rows}, {call})")
        defines: Defines = {
            **family.tile_defines(1, family.max_warps),
            "INPUT_BYTES": self._model.input.nbytes,
            "WORKSPACE_BYTES": max(link.local_bytes for link in links),
            "LINKS": LINK_SEPARATOR.join(calls),
        }
        return Variant(
            self._device,
            ("bus", "waiting", "link", "team_chain"),
            defines,
            [self._constants.buffer],
            mail_bytes=max(1, *(link.variant.mail_bytes for link in links)),
            exchanges=len(links) * MAX_EXCHANGES,
            uses_arena=True,
            linked=program.source,
        )

"""The ways to share an LSTM's work among groups, and an estimate of each one's time that picks among them."""

from dataclasses import dataclass, replace
from functools import cached_property

from qlstm.engine.families import PLANES, Family, divide_up, round_up
from qlstm.engine.operation import DIRECT_READERS
from qlstm.model import Lstm

# What one compute unit of a large GPU does in a microsecond, measured on an H200. Only their ratios matter.
_STREAMED_WEIGHT_BYTES = 90e3, 12e3  # by a whole group, and by one warp
_NEAR_WEIGHT_BYTES = 200e3, 60e3
_STAGED_BYTES = 50e3
_TENSOR_CORE_OPERAND_BYTES = 3e6  # multiplications, times the bytes of an operand
_SPLITTING_SESSIONS = 16  # Splitting a float32 weight takes as long as multiplying it for this many sessions.
_PORTABLE_MULTIPLICATIONS = 1e5
_CELLS = 700
_EXCHANGE_MICROSECONDS = 1.2
_BUS_MICROSECONDS, _COPY_MICROSECONDS = 0.6, 1.5
_BUS_BYTES = 25e3  # of an input that the host has just written
_SLIVER_MICROSECONDS = 0.05
_CACHE_BYTES = 64 << 10  # This much of the weights stays in a compute unit's cache from step to step.

_REGISTER_BYTES = 256  # A work-item can hold this much of the weights.
_MAX_PARTS_BYTES = 24 << 10
_MIN_SPLIT_BYTES = 256  # of operands for one warp
_DEEP_GATE_BYTES, _MIN_GATE_SPLIT_BYTES = 512, 128
_CPU_BLOCKS = 4
_CPU_MEMBER_BYTES, _MOST_CPU_MEMBERS = 256 << 10, 8
_MAILBOXES = 4  # This must match kernels/team.cl.


def _power_of_two_in(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


@dataclass(frozen=True)
class Shape:
    """`team` groups own `sessions` sessions. A group takes them in `blocks`, with `warps` warps."""

    sequence: bool
    slots: int
    blocks: int
    team: int
    warps: int
    sessions: int
    resident: bool = False  # its weights stay in local memory

    def groups(self, sessions: int) -> int:
        return divide_up(sessions, self.sessions) * self.team


@dataclass(frozen=True)
class ShapeChooser:
    layer: Lstm
    family: Family
    operand_bytes: int
    compute_units: int

    @cached_property
    def _tiles(self) -> int:
        return divide_up(self.layer.cells, self.family.tile_rows)

    def worth_building(self, sequence: bool) -> list[Shape]:
        """The best shape for each power of two of sessions, with and without waiting for team mates."""
        shapes = self._candidates(sequence)
        counts = [1 << power for power in range(17)]
        best = [self.best(shapes, count, waiting) for count in counts for waiting in (True, False)]
        return list(dict.fromkeys(best))

    def bucket(self, sessions: int) -> int:
        """Rounds the number of sessions up, so that few estimates are ever made."""
        return sessions if self.family.is_cpu and sessions < 128 else round_up(sessions, 4 if sessions < 128 else 32)

    def best(self, shapes: list[Shape], sessions: int, waiting: bool) -> Shape:
        if self.family.is_cpu:
            units, alone = self.compute_units, [shape for shape in shapes if shape.team == 1]
            teams = [shape for shape in shapes if waiting and shape.team > 1 and shape.groups(sessions) <= units]
            return ([shape for shape in alone if shape.sessions * units <= sessions] or teams or alone[:1])[-1]
        # A team that waits needs all its groups on the device at once.
        room = self.compute_units if waiting and self.family.teams_can_wait else 0
        allowed = [shape for shape in shapes if not self.mailbox_words(shape) or shape.groups(sessions) <= room]
        return min(allowed, key=lambda shape: self._microseconds(shape, sessions))

    def _candidates(self, sequence: bool) -> list[Shape]:
        family = self.family
        if family.is_cpu:
            splits = [*((slots, 1) for slots in family.slot_choices), (family.slot_choices[-1], _CPU_BLOCKS)]
            shapes = [Shape(sequence, slots, blocks, 1, 1, slots * blocks) for slots, blocks in splits]
            # Cores that would be idle share a sequence whose weights are too many for one core's cache.
            most = min(self.weight_bytes(shapes[0]) // _CPU_MEMBER_BYTES, self.compute_units, _MOST_CPU_MEMBERS)
            if sequence and family.teams_can_wait and most > 1:
                shapes.append(replace(shapes[0], team=divide_up(self._tiles, divide_up(self._tiles, most))))
        else:
            shares = [divide_up(self._tiles, 1 << power) for power in range(self.compute_units.bit_length())]
            teams = sorted({divide_up(self._tiles, share) for share in shares})
            shapes = [self._gpu_shape(sequence, slots, team) for team in teams for slots in family.slot_choices]
            shapes += [replace(shape, resident=True) for shape in shapes]
        # Only the smallest shape may keep its workspace in global memory.
        return [shapes[0], *(shape for shape in shapes[1:] if not self.spills(shape))]

    def lone_shape(self, sequence: bool, sessions: int) -> Shape:
        """One group of the most warps."""
        return replace(self._gpu_shape(sequence, sessions // self.family.block(1), 1), warps=self.family.max_warps)

    def _gpu_shape(self, sequence: bool, slots: int, team: int) -> Shape:
        family, tiles, blocks = self.family, divide_up(self._tiles, team), 1
        # With few tiles, smaller blocks put more warps to work.
        while slots > 2 and 2 * blocks * tiles <= family.max_warps:
            slots, blocks = slots // 2, 2 * blocks
        warps = min(family.max_warps // blocks, max(tiles, 8 // blocks)) * blocks
        shape = Shape(sequence, slots, blocks, team, family.max_warps, family.block(slots) * blocks)
        return replace(shape, warps=max(warps, min(tiles * blocks * self.gate_splits(shape), family.max_warps)))

    def _products(self, shape: Shape) -> list[tuple[int, int]]:
        """A member's tiles for the gates and for the projection, each as a count and a depth."""
        layer = self.layer

        def depth(size: int) -> int:
            return self.family.depth(size, self.operand_bytes)

        gate_depth = depth(layer.output.size) + (0 if shape.sequence else depth(layer.input.size))
        projection_tiles = divide_up(layer.output.size, self.family.tile_channels) * layer.projection
        return [
            (divide_up(self._tiles, shape.team), gate_depth),
            (divide_up(projection_tiles, shape.team), depth(layer.cells)),
        ]

    def gate_splits(self, shape: Shape) -> int:
        """How many warps share the depth of one unit of the gates, which costs a barrier."""
        tiles, depth = self._products(shape)[0]
        if shape.slots > 2 or depth * self.operand_bytes < _DEEP_GATE_BYTES:
            return 1
        most = min(shape.warps // (tiles * shape.blocks), depth * self.operand_bytes // _MIN_GATE_SPLIT_BYTES)
        return _power_of_two_in(most)

    def splits(self, shape: Shape) -> int:
        """How many warps share the depth of one unit of the projection. Their parts meet in local memory."""
        tiles, depth = self._products(shape)[1]
        if not tiles:
            return 1
        spare = max(self.family.local_bytes - self._areas(shape)["PARTS_AREA"], 0)
        room = 1 + min(spare, _MAX_PARTS_BYTES) // self._part_bytes(shape)
        most = min(shape.warps // (tiles * shape.blocks), depth * self.operand_bytes // _MIN_SPLIT_BYTES, room)
        return _power_of_two_in(most)

    def _part_bytes(self, shape: Shape) -> int:
        return self._products(shape)[1][0] * self.family.tile_channels * shape.sessions * 4

    def weight_bytes(self, shape: Shape) -> int:
        return self.family.tile_channels * self.operand_bytes * sum(n * depth for n, depth in self._products(shape))

    def _keeps_weights_in_registers(self, shape: Shape) -> bool:
        """The compiler loads weights once for a whole sequence if each warp always multiplies the same few."""
        if self.family.name != "tensor-core" or not shape.sequence or shape.resident or self.layer.projection:
            return False
        (tiles, depth), splits = self._products(shape)[0], self.gate_splits(shape)
        is_even = tiles * shape.blocks * splits == shape.warps and not depth * self.operand_bytes % (64 * splits)
        is_even &= splits > 1 or not self._tiles % tiles
        held = depth // splits * self.operand_bytes * (2 if self.operand_bytes == 4 else 1)  # float32 is held split.
        return is_even and shape.slots == 1 and not self.layer.layer_norm and held <= _REGISTER_BYTES

    def _microseconds(self, shape: Shape, sessions: int) -> float:
        layer, family = self.layer, self.family
        products = self._products(shape)
        tiles, depth = products[0]
        # A lone group's few weights stay in its cache from step to step.
        near = shape.resident or (shape.sequence and shape.team == 1 and self.weight_bytes(shape) <= _CACHE_BYTES)
        group_rate, warp_rate = _NEAR_WEIGHT_BYTES if near else _STREAMED_WEIGHT_BYTES
        all_splits, in_registers = (
            (self.gate_splits(shape), self.splits(shape)),
            self._keeps_weights_in_registers(shape),
        )
        rate, columns = _PORTABLE_MULTIPLICATIONS, shape.sessions
        if family.name == "tensor-core":
            rate = _TENSOR_CORE_OPERAND_BYTES / self.operand_bytes
            columns += _SPLITTING_SESSIONS * shape.blocks * (self.operand_bytes == 4 and not in_registers)

        time = self.weight_bytes(shape) / _STREAMED_WEIGHT_BYTES[0] if shape.resident and not shape.sequence else 0.0
        for (count, size), splits in list(zip(products, all_splits, strict=True))[: 1 + layer.projection]:
            count, size = count * splits, size // splits
            tile_bytes = 0 if in_registers else family.tile_channels * size * self.operand_bytes
            busy = min(count * shape.blocks, 4) / 4  # A compute unit has four schedulers.
            reading = count * tile_bytes / group_rate
            # The limits overlap, but not wholly.
            time += reading / 8 + max(
                reading,
                count * shape.blocks * tile_bytes / _NEAR_WEIGHT_BYTES[0],
                divide_up(count * shape.blocks, shape.warps) * tile_bytes / warp_rate,
                count * family.tile_channels * size * columns / (rate * busy),
            )
        time += max(tiles * family.tile_rows * shape.sessions, 128 * shape.slots) * (1 + layer.layer_norm) / _CELLS
        places = min(shape.sessions, sessions)
        if not shape.sequence:
            time += shape.sessions * depth * self.operand_bytes / _STAGED_BYTES
            # Each member reads the input over the bus, until a copy is cheaper, and writes a sliver of the output.
            time += min(shape.team - 1, 8) * _BUS_MICROSECONDS + (shape.team > DIRECT_READERS) * _COPY_MICROSECONDS
            time += shape.team * _SLIVER_MICROSECONDS * (not layer.projection)
        time += sum(_EXCHANGE_MICROSECONDS + 8 * places * words / _STAGED_BYTES for words in self._exchanges(shape))
        # Larger teams get a small penalty, so that near ties do not each need another kernel.
        return (time + 0.02 * shape.team.bit_length()) * divide_up(shape.groups(sessions), self.compute_units)

    def can_stream(self, shape: Shape) -> bool:
        """Whether reading a large input while computing is a gain. It is none if computing takes far longer."""
        if shape.team > 1 or "USES_BUS" not in self.family.defines:
            return False
        sessions = shape.sessions * self.compute_units
        return (
            self._microseconds(shape, sessions)
            <= 1.5 * sessions * self.layer.input.size * self.operand_bytes / _BUS_BYTES
        )

    def _exchanges(self, shape: Shape) -> list[int]:
        """An upper bound on the words per session in each exchange of a step."""
        layer = self.layer
        if shape.team == 1:
            return []
        hidden, state = (round_up(size, 64) * self.operand_bytes // 4 for size in (layer.cells, layer.output.size))
        exchanges = [hidden] * (layer.projection or shape.sequence) + [state] * (layer.projection and shape.sequence)
        return exchanges + [shape.team * PLANES * 4] * (layer.layer_norm * (1 + layer.peephole))

    def mailbox_words(self, shape: Shape) -> int:
        return shape.sessions * max(self._exchanges(shape), default=0)

    def mail_bytes(self, shape: Shape) -> int:
        return self.compute_units // shape.team * _MAILBOXES * 8 * self.mailbox_words(shape)

    def workspace(self, shape: Shape) -> dict[str, int]:
        """The offset of each area of a group's workspace, and the whole's size, by their names in the kernel."""
        offsets, family = self._areas(shape), self.family
        gate_parts = (2 - shape.sequence) * shape.warps * family.tile_channels * family.block(shape.slots) * 4
        parts = max((self.splits(shape) - 1) * self._part_bytes(shape), gate_parts * (self.gate_splits(shape) > 1))
        total = offsets["PARTS_AREA"] + parts
        return offsets | {"WEIGHT_AREA": total, "WORKSPACE_BYTES": total + self.weight_bytes(shape) * shape.resident}

    def _areas(self, shape: Shape) -> dict[str, int]:
        """The offsets up to that of the warps' partial sums, whose number depends on the room that is left."""
        layer, family = self.layer, self.family
        sizes = {"INPUT": layer.input.size, "STATE": layer.output.size, "HIDDEN": layer.cells}
        areas = {name: family.stride(size, self.operand_bytes) * self.operand_bytes for name, size in sizes.items()}
        if shape.sequence:
            areas["INPUT"] = 0
        # lstm_norm.cl's norm_workspace: 16 bytes of statistics, and as much for each part of the sums and each member.
        parts = max(1, shape.warps // shape.blocks) * (family.tile_rows if family.name == "portable" else 1)
        areas["NORM"] = PLANES * 16 * (1 + parts + shape.team) * layer.layer_norm
        offsets, total = {}, 0
        for name, size in areas.items():
            offsets[f"{name}_AREA"] = total
            total += round_up(shape.sessions * size, 64)
        return offsets | {"PARTS_AREA": total}

    def spills(self, shape: Shape) -> bool:
        return self.workspace(shape)["WORKSPACE_BYTES"] > self.family.local_bytes

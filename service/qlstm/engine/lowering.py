"""From a model's graph to the operations that run it, and the arena through which they pass values."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from qlstm.engine.arena import ArenaPlan, NarrowTypes, Route, plan_places
from qlstm.engine.chain import chain_of
from qlstm.engine.device import Device
from qlstm.engine.fused import FusedOperation
from qlstm.engine.layers import lower
from qlstm.engine.lstm import LstmOperation
from qlstm.engine.operation import Launcher, StatePlace
from qlstm.engine.schedule import Fused, Home, Schedule, Tiled, Value
from qlstm.engine.stages import Site
from qlstm.model import Array, Layer, Model, Signal, State
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Wire

# The time to compile a kernel grows faster than its length.
_MAX_STAGES, _STAGES_PER_TILED = 128, 6


def lower_model(
    device: Device, model: Model, places: list[StatePlace], *, may_chain: bool = True
) -> tuple[list[Launcher], ArenaPlan]:
    schedule = _schedule(device, model, places)
    narrow = _narrow_types(device, model, schedule)
    sizes: dict[Hashable, int] = {}
    turns: list[list[Hashable]] = []
    for kernel in schedule.kernels:
        if isinstance(kernel, Fused):
            values = [value for stage in kernel.values() for value in stage]
            turns.append([*values])
        else:
            values = [kernel.reads, kernel.writes]
            turns.append([*values, kernel])
            if isinstance(kernel.operation, LstmOperation):
                sizes[kernel] = kernel.operation.bytes_per_step
        sizes |= {value: value.nbytes for value in values if value.home is Home.ARENA}
    found, total = plan_places(turns, sizes)

    arena = {value: at for value, at in found.items() if isinstance(value, Value) and value.home is Home.ARENA}
    row_bytes = places[0].row_bytes if places else 0
    counters = [each for each in schedule.kernels if isinstance(each, Fused) and each.quantizes]
    operations = [
        each.operation if isinstance(each, Tiled) else FusedOperation(device, each, arena, row_bytes, narrow, counters)
        for each in schedule.kernels
    ]
    routes = [
        Route(arena.get(each.reads), arena.get(each.writes), found.get(each, 0)) if isinstance(each, Tiled) else Route()
        for each in schedule.kernels
    ]
    stages = sum(len(each.stages) if isinstance(each, Fused) else _STAGES_PER_TILED for each in schedule.kernels)
    may_chain &= stages <= _MAX_STAGES
    chain = chain_of(device, model, operations, routes, total, len(counters)) if may_chain else None
    plan = ArenaPlan(routes, total, narrow=narrow, counters=len(counters))
    if chain:
        plan = plan._replace(
            bytes_per_step=chain.bytes_per_step, chain=chain, chain_takes_all_steps=chain.takes_all_steps
        )
    return operations, plan


def _narrow_types(device: Device, model: Model, schedule: Schedule) -> NarrowTypes:
    """Only fused kernels know PCM, and only a GPU gains from float16."""
    tiled = {value.home for each in schedule.kernels if isinstance(each, Tiled) for value in (each.reads, each.writes)}

    def narrow_type(signal: Signal, home: Home, is_audio: bool) -> str | None:
        if signal.dtype != "float32" or (home in tiled if is_audio else device.family.is_cpu):
            return None
        return "int16" if is_audio else "float16"

    takes_audio = bool(model.sample_rate)
    return NarrowTypes(
        narrow_type(model.input, Home.INPUT, takes_audio), narrow_type(model.output, Home.OUTPUT, model.gives_audio)
    )


def _shape(layer: Layer) -> Hashable:
    return type(layer), frozenset((name, tensor.values.shape) for name, tensor in layer.tensors.items())


def _schedule(device: Device, model: Model, places: list[StatePlace]) -> Schedule:
    schedule = Schedule(model.input.size, model.input.dtype, device.family.lanes)
    # What each of the model's sources has become. A layer that only moves values becomes a list of labels.
    lowered: dict[int, Value | Array] = {INPUT: schedule.input}

    def labels(source: int) -> Array:
        return found.labels if isinstance(found := lowered[source], Value) else found

    def read(wire: Wire) -> Array:
        if wire.run:
            return labels(wire.run)[: wire.size]
        result = wire.labels.copy()
        for source, at, elements in wire.parts:
            if source != CONSTANT:
                result[at] = labels(source)[elements]
        return result

    shapes = Counter(map(_shape, model.layers))
    # These states read a later layer. Each is listed under the last source that it waits for.
    waiting: dict[int, list[tuple[Site, Wire]]] = defaultdict(list)
    for source, (layer, wire, place) in enumerate(
        zip(model.layers, model.wiring.reads, places, strict=True), FIRST_LAYER
    ):
        site = Site(device, schedule, place, single_steps=model.feeds_back, has_twin=shapes[_shape(layer)] > 1)
        if isinstance(layer, State) and model.feeds_back:
            lowered[source] = site.state("value", layer.output.size)
            waiting[max(source, wire.sources[-1])].append((site, wire))
        else:
            lowered[source] = lower(layer, read(wire), site)
        for state_site, state_wire in waiting.pop(source, []):
            state_site.keep("value", read(state_wire))
        if len(schedule.open.stages) >= _MAX_STAGES:
            schedule.end_kernel()

    schedule.give(read(model.wiring.result), model.output.dtype)
    return schedule

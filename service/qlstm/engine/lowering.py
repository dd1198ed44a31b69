"""From a model's graph to the operations that run it, and the arena through which they pass values."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from qlstm.engine.arena import ArenaPlan, NarrowTypes, Route, SequencePlan, plan_places
from qlstm.engine.chain import chain_of
from qlstm.engine.device import Device
from qlstm.engine.fused import FusedOperation
from qlstm.engine.gemm import GemmOperation
from qlstm.engine.lstm import LstmOperation
from qlstm.engine.operation import Launcher, StatePlace
from qlstm.engine.schedule import Fused, Home, Schedule, Tiled, Value
from qlstm.engine.scheduling import MAX_STAGES, SharedOperations, sequence_schedule, step_schedule
from qlstm.engine.team_chain import team_chain_of
from qlstm.model import Model, Signal

_STAGES_PER_TILED = 6
_MAX_TEAM_STAGES = 8 * MAX_STAGES  # Its links are compiled one by one, so a team chain may be longer than a chain.
_LONG_STEPS = 9  # With fewer steps, the launches of a second schedule cost more than it gains.
_MAX_WINDOW_BYTES = 64 << 20  # of the arena, for all the steps of one window


class _Lowered(NamedTuple):
    operations: list[Launcher]
    routes: list[Route]
    bytes_per_step: int


def lower_model(device: Device, model: Model, places: list[StatePlace]) -> tuple[list[Launcher], ArenaPlan]:
    shared: SharedOperations = defaultdict(list)
    schedule = step_schedule(device, model, places, shared)
    second = sequence_schedule(device, model, places, shared) if _holds_steps_back(model, schedule) else None
    schedules = [schedule, second] if second else [schedule]
    narrow, counters = _narrow_types(device, model, schedules), max(map(_counters, schedules))
    operations, routes, total = _lower(device, schedule, places, narrow, counters)
    stages = sum(len(each.stages) if isinstance(each, Fused) else _STAGES_PER_TILED for each in schedule.kernels)
    chain = chain_of(device, model, operations, routes, total, counters) if stages <= MAX_STAGES else None
    total, sequences = chain.bytes_per_step if chain else total, None
    if second:
        lowered = _lower(device, second, places, narrow, counters)
        routed, total = list(zip(lowered.operations, lowered.routes, strict=True)), max(total, lowered.bytes_per_step)
        # With a session for each compute unit, the device is busy even if their steps go in order.
        few = device.info.compute_units - 1
        sequences = SequencePlan(routed, 2) if model.feeds_back else SequencePlan(routed, _LONG_STEPS, few)
    joined = chain or (team_chain_of(device, model, operations, routes) if stages <= _MAX_TEAM_STAGES else None)
    plan = ArenaPlan(routes, total, narrow=narrow, chain=joined, counters=counters, sequences=sequences)
    return operations, plan._replace(chain_takes_all_steps=bool(chain and chain.takes_all_steps))


def lower_for_windows(
    device: Device, model: Model, places: list[StatePlace], window: int
) -> tuple[list[Launcher], ArenaPlan]:
    """One schedule for sequences of `window` steps. The plan's rounds say how many of them it takes at once."""
    shared: SharedOperations = defaultdict(list)
    schedule, span = step_schedule(device, model, places, shared), 1 if model.feeds_back else window
    # A CPU has no idle units that would gain from more kernels, unless those save it the rounds.
    gains = window > 1 and _holds_steps_back(model, schedule) and (model.feeds_back or not device.family.is_cpu)
    second = sequence_schedule(device, model, places, shared) if gains else None
    if second and window * _arena_places(second)[1] <= _MAX_WINDOW_BYTES:
        schedule, span = second, window
    counters = _counters(schedule)
    operations, routes, total = _lower(device, schedule, places, NarrowTypes(), counters)
    return operations, ArenaPlan(routes, total, range(0, window, span), counters=counters)


def _holds_steps_back(model: Model, schedule: Schedule) -> bool:
    """Whether layers that are on no loop may have to wait for the step before."""
    return model.feeds_back or any(isinstance(each, Fused) and each.in_order for each in schedule.kernels)


def _counters(schedule: Schedule) -> int:
    return sum(isinstance(each, Fused) and each.quantizes for each in schedule.kernels)


def _arena_places(schedule: Schedule) -> tuple[dict[Hashable, int], int]:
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
    return plan_places(turns, sizes)


def _lower(
    device: Device, schedule: Schedule, places: list[StatePlace], narrow: NarrowTypes, counters: int
) -> _Lowered:
    found, total = _arena_places(schedule)
    arena = {value: at for value, at in found.items() if isinstance(value, Value) and value.home is Home.ARENA}
    row_bytes, counter = places[0].row_bytes if places else 0, 0
    operations: list[Launcher] = []
    for each in schedule.kernels:
        if isinstance(each, Tiled):
            operations.append(each.operation)
        else:
            operations.append(FusedOperation(device, each, arena, row_bytes, narrow, counters, counter))
            counter += each.quantizes
    routes = [
        Route(arena.get(each.reads), arena.get(each.writes), found.get(each, 0)) if isinstance(each, Tiled) else Route()
        for each in schedule.kernels
    ]
    for operation, route in zip(operations, routes, strict=True):
        product = operation.input_product if isinstance(operation, LstmOperation) else operation
        if isinstance(product, GemmOperation):
            product.reads_input = route.reads is None
    return _Lowered(operations, routes, total)


def _narrow_types(device: Device, model: Model, schedules: Sequence[Schedule]) -> NarrowTypes:
    """Only fused kernels know PCM, and only a GPU gains from float16."""
    kernels = [kernel for schedule in schedules for kernel in schedule.kernels]
    tiled = {value.home for each in kernels if isinstance(each, Tiled) for value in (each.reads, each.writes)}

    def narrow_type(signal: Signal, home: Home, is_audio: bool) -> str | None:
        if signal.dtype != "float32" or (home in tiled if is_audio else device.family.is_cpu):
            return None
        return "int16" if is_audio else "float16"

    takes_audio = bool(model.sample_rate)
    return NarrowTypes(
        narrow_type(model.input, Home.INPUT, takes_audio), narrow_type(model.output, Home.OUTPUT, model.gives_audio)
    )

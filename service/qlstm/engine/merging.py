"""Merges a fused kernel's pointwise stages, so that on a GPU a value goes from one to the next in a register."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple, cast

from qlstm.engine.schedule import Argument, FunctionCall, Home, Value

Stage = Sequence[FunctionCall]


class _Pointwise(NamedTuple):
    """A stage that is one loop: at each point of a box, it puts a result in a place."""

    shape: tuple[Argument, ...]
    place: FunctionCall
    result: FunctionCall

    @property
    def value(self) -> Value:
        return next(self.place.values())


def merge_stages(stages: Sequence[Stage]) -> list[Stage]:
    uses = Counter(value for stage in stages for call in stage for value in call.values())
    merged: list[Stage] = []
    run: list[_Pointwise] = []
    for stage in stages:
        new = _as_pointwise(stage)
        if new and run and _can_join(run, new):
            run.append(new)
            merged[-1] = [_merged(run, uses)]
        else:
            run = [new] if new else []
            merged.append(stage)
    return merged


def _as_pointwise(stage: Stage) -> _Pointwise | None:
    if len(stage) != 1 or stage[0].name != "EACH_POINT":
        return None
    *shape, put = stage[0].arguments
    place, result = cast(tuple[FunctionCall, FunctionCall], cast(FunctionCall, put).arguments)
    return _Pointwise(tuple(shape), place, result)


def _operands(call: FunctionCall) -> Iterator[FunctionCall]:
    return (each for each in call.arguments if isinstance(each, FunctionCall) and any(each.values()))


def _can_join(run: list[_Pointwise], new: _Pointwise) -> bool:
    """Each point may read only those of the run's results that it computed itself."""
    places = {each.value: each.place for each in run}

    def is_at_hand(operand: FunctionCall) -> bool:
        if (place := places.get(next(operand.values()))) is None:
            return True
        element = cast(FunctionCall, operand.arguments[0]) if operand.name == "REAL" else operand
        return element.name == place.name == "STRIDED" and element.arguments == place.arguments

    return new.shape == run[0].shape and all(map(is_at_hand, _operands(new.result)))


def _merged(run: list[_Pointwise], uses: Counter[Value]) -> FunctionCall:
    results = {each.value: FunctionCall("RESULT", index) for index, each in enumerate(run)}
    inner_uses = Counter(value for each in run for call in (each.place, each.result) for value in call.values())
    loads: list[FunctionCall] = []
    steps: list[FunctionCall] = []

    def at_hand(argument: Argument) -> Argument:
        if not isinstance(argument, FunctionCall):
            return argument
        if (value := next(argument.values(), None)) in results:
            return results[value]
        if argument.name != "REAL":
            return argument
        loaded = FunctionCall("LOADED", len(loads))
        loads.append(FunctionCall("SET", loaded, argument))
        return loaded

    for each in run:
        result = FunctionCall(each.result.name, *map(at_hand, each.result.arguments))
        steps.append(FunctionCall("SET", results[each.value], result))
        if each.value.home is not Home.WORK or uses[each.value] > inner_uses[each.value]:
            steps.append(FunctionCall("PUT", each.place, results[each.value]))
    return FunctionCall("EACH_MERGED_POINT", *run[0].shape, len(loads), len(run), _in_turn(loads), _in_turn(steps))


def _in_turn(calls: Sequence[Argument]) -> Argument:
    return reduce(lambda first, second: FunctionCall("THEN", first, second), calls) if calls else ""

"""Fits a precision to a model: picks the float scalers that pay, and the layers that must stay finer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from qlstm.convert.quantize.calibration import Ranges, calibrate
from qlstm.convert.quantize.precisions import PRECISIONS, has_matrices, in_precisions
from qlstm.convert.quantize.rebuild import Rebuilt, rebuild
from qlstm.convert.quantize.rounding import Moments, equalized, input_matrices, measure_moments
from qlstm.convert.quantize.scalers import Spreads, uneven_ends, with_scalers
from qlstm.convert.quantize.streams import shortened
from qlstm.convert.quantize.verdict import measure
from qlstm.model import Array, Model

_MIN_SCALER_GAIN = 2.0  # dB; for less, a model that takes and gives codes is worth more

# By the index of a source layer, the precision that it has in place of the one asked for. None is the source's own.
Exceptions = Mapping[int, str | None]


@dataclass(frozen=True)
class Plan:
    """A float model that computes what the source does, and all that is needed to round it."""

    model: Model
    precision: str
    matrices: Mapping[int, int]  # for each layer of the source that has matrices, the layer here that holds them
    ends: Sequence[int]  # for each layer of the source, the one here that gives its output
    ranges: Ranges | None = None
    moments: Sequence[Moments] = ()
    scalers: tuple[str, ...] = ()  # what was added, in words
    gain: float = 0.0  # of the scalers, in dB on the calibration data

    @classmethod
    def of(cls, model: Model, precision: str) -> "Plan":
        """With plain rounding, which needs no data."""
        matrices = {index: index for index, layer in enumerate(model.layers) if has_matrices(layer)}
        return cls(model, precision, matrices, range(len(model.layers)))

    def build(self, exceptions: Exceptions | None = None) -> Rebuilt:
        precisions: list[str | None] = [self.precision] * len(self.model.layers)
        for index, precision in (exceptions or {}).items():
            precisions[self.matrices[index]] = precision
        model, ends = in_precisions(self.model, precisions, self.ranges, self.moments)
        return Rebuilt(model, [ends[end] for end in self.ends])

    def changed(self, to: Rebuilt, holders: Sequence[int], *scalers: str) -> "Plan":
        matrices = {index: holders[place] for index, place in self.matrices.items()}
        return Plan(to.model, self.precision, matrices, [to.ends[n] for n in self.ends], scalers=scalers + self.scalers)


def calibrated(source: Model, precision: str, streams: Sequence[Array], progress: bool, scalers: bool) -> Plan:
    """Plans are weighed and compared on short streams, which is quick. The chosen one's ranges come from whole ones."""
    short = shortened(streams)

    def weighed(plan: Plan) -> Plan:
        return replace(plan, moments=measure_moments(plan.model, short, progress))

    def with_ranges(plan: Plan, data: Sequence[Array]) -> Plan:
        return replace(plan, ranges=calibrate(plan.model, data, progress)) if precision == "int8" else plan

    def standardised(inputs: Spreads, outputs: Spreads) -> Plan:
        added = ["a scaler at the input"] * bool(inputs) + ["a scaler at the output"] * bool(outputs)
        return weighed(plain.changed(*with_scalers(source, inputs, outputs), *added))

    def evened(plan: Plan) -> list[Plan]:
        layers = plan.model.layers
        index = next((index for index, layer in enumerate(layers) if input_matrices(layer)), 0)
        if not (pair := equalized(layers[index], plan.moments[index])):
            return []
        even = rebuild(plan.model, lambda each, _: pair if each == index else [layers[each]], {})
        return [weighed(plan.changed(even, even.ends, "a `scale` layer at the input"))]

    plain = weighed(Plan.of(source, precision))
    if not scalers:
        return with_ranges(plain, streams)
    inputs, outputs = uneven_ends(source, short)
    plans = [plain, *evened(plain), *([standardised(inputs, {})] if inputs else [])]
    if outputs and precision == "int8":  # int8-weights has a scale for each output already
        ending = standardised({}, outputs)
        plans += [ending, *evened(ending)]
        plans += [standardised(inputs, outputs)] if inputs else []
    if len(plans) == 1:
        return with_ranges(plain, streams)
    plans = [with_ranges(plan, short) for plan in plans]
    scores = [measure(source, plan.build(), short, progress).overall for plan in plans]
    best = 0
    for index, score in enumerate(scores):
        if score - scores[best] >= _MIN_SCALER_GAIN:
            best = index
    chosen = replace(plans[best], gain=scores[best] - scores[0]) if best else plans[0]
    return with_ranges(chosen, streams) if len(short) > len(streams) else chosen


def fewest_exceptions(source: Model, plan: Plan, snr: Callable[[Exceptions], float], limit: float) -> Exceptions:
    """The layers to keep finer so that `snr` reaches `limit`, of which none can be spared.

    There are none if nothing short of the source itself reaches it.
    """
    rounded, ends = in_precisions(plan.model, [plan.precision] * len(plan.model.layers), plan.ranges)
    lossy = [n for n, at in plan.matrices.items() if rounded.layers[ends[at]].precision != source.layers[n].precision]
    kept: dict[int, str | None] = {}
    # The layer that does most harm when it alone is rounded comes first.
    for index in sorted(lossy, key=lambda index: snr({other: None for other in lossy if other != index})):
        kept[index] = None
        if snr(kept) >= limit:
            break
    for index in reversed(list(kept)):
        if snr(fewer := {other: None for other in kept if other != index}) >= limit:
            kept = dict(fewer)
    for index in kept:
        finer = PRECISIONS[PRECISIONS.index(plan.precision) + 1 : PRECISIONS.index(source.layers[index].precision)]
        kept[index] = next((each for each in finer if snr(kept | {index: each}) >= limit), None)
    is_source = len(kept) == len(lossy) and not any(kept.values())
    return {} if is_source or snr(kept) < limit else dict(sorted(kept.items()))

"""Turns the record of many steps into the layers of one.

The rows of a call that share a time are a slice. Slices that do the same thing at different times have the same role,
whether one operator made them all or the file has a copy for each step. The step is the slices of the last time. Where
one reads an earlier slice, it reads the past of the last slice with that role, and the first slices show what stands in
for the steps before the start.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qlstm.convert.core.tape import CONSTANT, TIMELESS, Call, NotStreamable, Tape
from qlstm.model import Array, Context, State, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import INPUT, constant_of, source_of

_STEPS_COMPARED = 64  # at each end, beyond the longest lag; the numerical check covers those between
_SLICE_BYTES = 600  # of the Python objects that describe one
_UNKNOWN = -1  # in place of a label


@dataclass(frozen=True, eq=False)
class _Slice:
    call: Call
    rows: Array
    time: int
    role: int

    @property
    def reads(self) -> Array:
        return self.call.reads[self.rows].ravel()


class _Reader(NamedTuple):
    """What a layer of the step reads: labels of the step, and how many steps ago."""

    labels: Array
    lags: Array


class Roll:
    """`ports` has the step's labels for the first label of each input on the tape."""

    def __init__(self, tape: Tape, draft: Draft, ports: dict[int, Array]) -> None:
        self._tape, self._draft, self._ports, self._last = tape, draft, ports, tape.length - 1
        self._slices: list[_Slice] = []
        # For each value on the tape: its slice, and its role and place there
        self._slice_of, self._role_of = np.zeros((2, tape.size), np.int64)
        self._by_role: dict[int, list[_Slice]] = defaultdict(list)
        self._cut_slices()
        self._placed: dict[_Slice, Array] = {}
        self._readers: dict[_Slice, _Reader] = {}
        self._before_start: dict[tuple[_Slice, int], list[tuple[Array, Array, Array]]] = defaultdict(list)
        self._on_loop: dict[tuple[_Slice, int], bool] = {}
        self.looks_back = self.recurs = False
        self.starts: dict[int, int] = {}  # inputs that are the value of a label in the step before the first

    def step(self, results: dict[str, Array]) -> None:
        """Makes the draft's outputs, which are these labels of the tape's last step."""
        one_row = np.zeros(1, np.int64)
        ends = {name: _Slice(Call(None, each[None], each), one_row, self._last, 0) for name, each in results.items()}
        waiting = list(ends.values())
        while waiting:
            reader, known = waiting.pop(), len(self._placed)
            self._readers[reader] = self._locate(reader.reads)
            waiting += [each for each in list(self._placed)[known:] if each.call.layer]
            if reader in self._placed:
                self._draft.reads[self._source(reader)] = self._readers[reader].labels
        for reader, (labels, lags) in self._readers.items():
            for source in np.unique(source_of(labels[lags > 0])).tolist():
                looped = reader in self._placed and self._source(reader) in self._draft.needs(np.array([source << 32]))
                self._on_loop[reader, source] = looped
        for reader in self._readers:
            if reader in self._placed and reader.time == self._last:
                earlier, reach = self._by_role[reader.role][:-1], self._readers[reader].lags.max() + _STEPS_COMPARED
                for then in dict.fromkeys(earlier[:reach] + earlier[-_STEPS_COMPARED:]):
                    self._compare(reader, reader.reads, then.reads, then.time)
        for source, looped in dict.fromkeys((source, looped) for (_, source), looped in self._on_loop.items()):
            readers = [each for each in self._readers if self._on_loop.get((each, source)) == looped]
            try:
                self._keep_past(source, looped, readers)
            except NotStreamable:  # They may only pad the start differently, as a pooling and a convolution do.
                for each in readers:
                    self._keep_past(source, looped, [each])
        for name, end in ends.items():
            self._draft.outputs[name] = self._readers[end].labels.reshape(results[name].shape)

    def _cut_slices(self) -> None:
        tape, seen = self._tape, Counter[tuple[object, ...]]()
        roles: dict[tuple[object, ...], int] = {}
        for call in (call for call in tape.calls if call.gives.size):
            times = tape.times(call.gives[:, 0])
            rows = np.flatnonzero((tape.streams(call.gives[:, 0]) <= 0) & (times != CONSTANT))
            rows = rows[np.argsort(times[rows], kind="stable")]
            cuts = np.flatnonzero(np.diff(times[rows])) + 1
            tape.hold(len(cuts) * _SLICE_BYTES)
            for part in np.split(rows, cuts) if len(rows) else ():
                tape.budget.check()
                time, reads = int(times[part[0]]), call.reads[part]
                # Only what it reads of its own step counts, since the first steps read padding for the rest.
                work = call.key, np.where(tape.times(reads) == time, self._role_of[tape.index(reads)], 0).tobytes()
                seen[time, *work] += 1
                role = roles.setdefault((seen[time, *work], *work), len(roles) + 1)
                values = tape.index(call.gives[part]).ravel()
                self._slice_of[values], self._role_of[values] = len(self._slices), (role << 32) + np.arange(len(values))
                self._slices.append(_Slice(call, part, time, role))
                self._by_role[role].append(self._slices[-1])
        for members in self._by_role.values():
            members.sort(key=lambda each: each.time)

    def _groups(self, labels: Array) -> list[tuple[_Slice, Array]]:
        """The slices that hold these labels, each with its places among them."""
        varying = np.flatnonzero(self._tape.times(labels) != CONSTANT)
        numbers = self._slice_of[self._tape.index(labels[varying])]
        order = np.argsort(numbers, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1) if len(order) else []
        return [(self._slices[numbers[part[0]]], varying[part]) for part in parts]

    def _counterpart(self, found: _Slice) -> _Slice:
        """The last step's slice in this role. With none, the slice itself is computed late, from earlier values."""
        latest = self._by_role[found.role][-1]
        return latest if latest.time == self._last and found.time != TIMELESS else found

    def _locate(self, reads: Array) -> _Reader:
        self._tape.budget.check()
        labels, lags = reads.copy(), np.zeros(len(reads), np.int64)
        for found, places in self._groups(reads):
            latest = self._counterpart(found)
            if latest not in self._placed:
                self._placed[latest] = self._place(latest)
            labels[places] = self._placed[latest][self._role_of[self._tape.index(reads[places])] & 0xFFFFFFFF]
            lags[places] = latest.time - found.time
        return _Reader(labels, lags)

    def _place(self, found: _Slice) -> Array:
        layer, rows = found.call.layer, len(found.rows)
        if layer is None:
            return self._ports[int(found.call.gives[0, 0])]
        self.recurs |= bool(layer.fresh_state())
        return self._draft.place(layer.for_rows(rows), found.reads)

    def _source(self, reader: _Slice) -> int:
        return int(source_of(self._placed[reader][0]))

    def _compare(self, reader: _Slice, now: Array, then: Array, time: int) -> None:
        """Checks that an earlier step read what the last one reads, and notes what it read from before the start."""
        tape = self._tape
        labels, lags = self._locate(now)
        fixed, early, times = tape.times(now) == CONSTANT, lags > time, tape.times(then)
        misplaced = (lags > 0) & (np.where(early, times >= 0, times != time - lags))
        if misplaced.any() or (now[fixed] != then[fixed]).any():
            raise NotStreamable(f"does something else at step {time} than at later ones; expected the same at each")
        for source in np.unique(source_of(labels[early])).tolist():
            chosen = early & (source_of(labels) == source)
            self._before_start[reader, source].append((labels[chosen], lags[chosen] - time, then[chosen]))
        for late, places in self._groups(now):
            if 0 <= late.time < self._last and self._counterpart(late) is late:
                for other, members in self._groups(then[places]):
                    if other.call.key == late.call.key:
                        chosen = places[members]
                        rows = np.unique([_rows(late.call, now[chosen]), _rows(other.call, then[chosen])], axis=1)
                        self._compare(late, late.call.reads[rows[0]].ravel(), other.call.reads[rows[1]].ravel(), time)

    def _keep_past(self, source: int, looped: bool, readers: list[_Slice]) -> None:
        """Adds the layers that hold a source's earlier values, and makes these readers read them."""
        draft = self._draft
        reads = [self._readers[each] for each in readers]
        kept = np.unique(np.concatenate([labels[(lags > 0) & (source_of(labels) == source)] for labels, lags in reads]))
        steps = max(int(lags[source_of(labels) == source].max()) for labels, lags in reads)
        fresh = self._fresh([seen for each in readers for seen in self._before_start[each, source]], kept, steps)
        self.looks_back, self.recurs = True, self.recurs or looped

        def keep(kind: type[Context | State], labels: Array, size: int, values: Array) -> Array:
            tensors = {"fresh": Tensor(values.ravel())} if values.any() else {}
            return draft.add(kind, labels, size, tensors=tensors).reshape(-1, len(kept))

        if not looped:
            history = keep(Context, kept, (steps + 1) * len(kept), fresh)
        else:
            past = keep(State, kept, len(kept), fresh[-1])
            past = keep(Context, past[0], steps * len(kept), fresh[:-1]) if steps > 1 else past
            history = np.concatenate([past, kept[None]])
        for labels, lags in reads:  # The draft holds these very arrays.
            chosen = np.isin(labels, kept)
            labels[chosen] = history[steps - lags[chosen], np.searchsorted(kept, labels[chosen])]

    def _fresh(self, sightings: list[tuple[Array, Array, Array]], kept: Array, steps: int) -> Array:
        """The values [steps, kept] that stand in for the steps before the first. Those that no step showed are 0."""
        found = np.full((steps, len(kept)), _UNKNOWN)
        for labels, ago, stand_ins in sightings:
            places = steps - ago, np.searchsorted(kept, labels)
            if ((found[places] != stand_ins) & (found[places] != _UNKNOWN)).any():
                raise NotStreamable("pads the start of a stream in two ways; expected one value for each earlier step")
            found[places] = stand_ins
        given = (found != _UNKNOWN) & (self._tape.times(found) == TIMELESS)
        if given.any():
            inputs = self._locate(found[given]).labels
            if given[:-1].any() or (source_of(inputs) != INPUT).any():
                raise NotStreamable(
                    "starts from values that it computes, or from several steps of an input; expected a constant, "
                    "or a state input as it is"
                )
            self.starts |= zip(inputs.tolist(), kept[given[-1]].tolist(), strict=True)
        return constant_of(np.where(given | (found == _UNKNOWN), 0, found))


def _rows(call: Call, labels: Array) -> Array:
    rows: Array = (labels - call.gives[0, 0]) // call.gives.shape[1]
    return rows

"""The models that a server has loaded."""

import itertools
import logging
import math
import queue
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW, Builder, Device, Pipeline
from qlstm.engine.pool import RowLayout
from qlstm.errors import PoolFull
from qlstm.model import Bundle, parse_bundle
from qlstm.sessions.answers import LastOutputs
from qlstm.sessions.chunks import Tails
from qlstm.sessions.errors import ModelBuilding, UnknownModel, version_not_served
from qlstm.sessions.limits import Footprint, Limits
from qlstm.sessions.messages import ModelView

log = logging.getLogger(__name__)

T = TypeVar("T")

_WARM_UP_STEPS = 3  # Of each session
_ids = itertools.count(1)
# While streams are on time, no batch is much larger or longer than this.
_WARM_UP_SESSIONS, _WARM_UP_SECONDS = 4096, 0.003


class ServedModel:
    """One version of a model, configured on the device. Sessions refer to this object, never to a name."""

    def __init__(self, bundle: Bundle, device: Device, limits: Limits, builder: Builder | None = None) -> None:
        self.id = next(_ids)
        self.name = bundle.name
        self.version = bundle.version
        self.bundle = bundle
        self.model = bundle.model
        self.output_bytes = self.model.output.nbytes
        self.footprint = Footprint(
            row=RowLayout(self.model).row_bytes + self.output_bytes,
            record=self.model.state_bytes + self.output_bytes + self.model.input.nbytes,
            device_memory=device.info.memory_bytes,
            largest_buffer=device.largest_buffer,
        )
        quota = limits.quota(self.footprint)
        self.view = ModelView(self.id, self.name, self.version, self.model, quota.max_rows)
        rows = quota.resident + quota.spare_rows
        self.pipeline = Pipeline(device, bundle.model, rows, builder=builder, name=self.name)
        self.pool = self.pipeline.pool
        # The shortest time per step so far. It sets the size of the batches that give way.
        self.step_seconds = math.inf
        if self.model.sample_rate:
            with suppress(PoolFull):
                self._warm_up()
        # The output of the single step that wrote each row: the answer to a repeat of that step.
        self.last_output = LastOutputs(self.model.output, self.pipeline.narrow.output, self.pool.rows + 1)
        self.tails = Tails(self.model.input.size, self.model.input.dtype)

    @property
    def rows_used(self) -> int:
        return self.pool.used

    def allocate(self, count: int) -> NDArray[np.int32]:
        """Rows of the pool, each with a place in `last_output`. Raises PoolFull."""
        rows = self.pool.allocate(count)
        try:
            self.last_output.reserve(self.pool.rows + 1)
        except PoolFull:
            self.pool.release(rows)
            raise
        return rows

    def output_dtype(self, wanted: str | None) -> np.dtype[Any]:
        """The wanted type if the device can write it, or else the model's own."""
        return np.dtype(wanted if wanted and wanted == self.pipeline.narrow.output else self.model.output.dtype)

    def _warm_up(self) -> None:
        """Runs ever larger batches, so that the first callers do not wait while their memory is allocated."""
        most, sessions, seconds = min(_WARM_UP_SESSIONS, self.pipeline.max_sessions, self.pool.free), 4, 0.0
        while sessions < most and seconds < _WARM_UP_SECONDS:
            sessions = min(4 * sessions, most)
            seconds = min(self._time_batch(sessions) for _ in range(2))
            self.step_seconds = min(self.step_seconds, seconds / sessions)
        if self.pipeline.device.info.kind == "gpu":  # Pinning memory takes as long as several frames.
            self.pipeline.reserve(_WARM_UP_STEPS * sessions)

    def _time_batch(self, sessions: int) -> float:
        rows, signal = self.pool.allocate(sessions), self.model.input
        try:
            inputs, started = np.zeros((sessions, 1, signal.size), signal.dtype), time.perf_counter()
            self.pipeline.run(np.full(sessions, FRESH_ROW), rows, inputs)
            return time.perf_counter() - started
        finally:
            self.pool.release(rows)


class Catalog:
    """Every loaded version of every model, and which version new sessions get. Any thread may use it.

    A version stays loaded while it is current or anything refers to its ServedModel: a resident session, a request,
    a batch on the device or a stream. So none can be unloaded under work in flight.
    """

    def __init__(self, device: Device, limits: Limits) -> None:
        self.device = device
        self.builder = Builder(device)
        self._limits = limits
        self._changing = threading.Lock()
        # Different versions are built side by side, and each only once.
        self._build_locks: weakref.WeakValueDictionary[tuple[str, str], threading.Lock] = weakref.WeakValueDictionary()
        self._versions: weakref.WeakValueDictionary[tuple[str, str], ServedModel] = weakref.WeakValueDictionary()
        self.by_id: weakref.WeakValueDictionary[int, ServedModel] = weakref.WeakValueDictionary()
        self._unused: queue.SimpleQueue[tuple[str, str, Pipeline]] = queue.SimpleQueue()
        # These four are replaced and never changed in place, so that readers need no lock.
        self.current: dict[str, ServedModel] = {}
        self.broken: dict[str, str] = {}
        self.building: frozenset[str] = frozenset()
        self.has_been_whole = False  # At some time, the folder had a model and no broken bundle.
        self.stray: dict[str, str] = {}

    @property
    def versions(self) -> int:
        return len(self._versions)

    @property
    def loaded_versions(self) -> set[str]:
        return {served.version for served in self.loaded_models()}

    def loaded_models(self) -> list[ServedModel]:
        return [served for each in self._versions.valuerefs() if (served := each()) is not None]

    @property
    def kernels_building(self) -> int:
        return sum(served.pipeline.kernels_building for served in self.loaded_models())

    @property
    def largest_record(self) -> int:
        """The size to expect for a stored session whose model is not known yet."""
        return max((served.footprint.record for served in self.loaded_models()), default=1)

    def load(self, bundle: Bundle) -> ServedModel:
        """Makes a bundle the current version of its name. Builds kernels, so keep it off the event loop."""
        served = self._build(bundle)
        with self._changing:
            self.current = self.current | {bundle.name: served}
            self.broken = _without(self.broken, bundle.name)
        return served

    def restore(self, name: str, data: bytes) -> ServedModel:
        """Loads a stored bundle without making it current. It stays loaded while the caller holds it."""
        return self._build(parse_bundle(name, data))

    def loaded(self, name: str, version: str) -> ServedModel | None:
        return self._versions.get((name, version))

    def withdraw(self, name: str) -> bool:
        """Opens no more sessions of this model, and says whether it was served."""
        with self._changing:
            was_served = name in self.current
            self.current, self.broken = _without(self.current, name), _without(self.broken, name)
        return was_served

    def note_broken(self, name: str, reason: str) -> None:
        with self._changing:
            self.broken = self.broken | {name: reason}

    def unload_unused(self) -> int:
        """Frees the device memory of versions that nothing refers to, and counts them. It is not thread-safe."""
        count = self._unused.qsize()
        for _ in range(count):
            name, version, pipeline = self._unused.get()
            pipeline.close()
            log.info("Unloaded %s, version %s", name, version, extra={"model": name, "version": version})
        return count

    def find(self, name: str, version: str | None = None) -> ServedModel:
        """Any loaded version. `Sessions.find_model` decides which of them a client may name."""
        return (version is not None and self.loaded(name, version)) or self.find_current(name, version)

    def find_current(self, name: str, version: str | None = None) -> ServedModel:
        # This is read first, since a model becomes current before it leaves `building`.
        is_building = name in self.building
        served = self.current.get(name)
        if served is None:
            if is_building:
                raise ModelBuilding(f"model {name!r} is being built, which can take 10 s or more; try again shortly")
            if reason := self.broken.get(name):
                raise UnknownModel(f"model {name!r} could not be loaded: {reason}")
            names = ", ".join(sorted(self.current)) or "none"
            raise UnknownModel(f"there is no model {name[:100]!r}; served models: {names}")
        if version not in (None, served.version):
            raise version_not_served(served.name, served.version, str(version))
        return served

    def check_served(self, model: ServedModel) -> None:
        """A model that was removed takes no new sessions, though its versions stay loaded for those that it has."""
        self.find(model.name)

    def close(self) -> None:
        self.builder.stop()
        self.unload_unused()
        for served in list(self._versions.values()):
            served.pipeline.close()

    def _build(self, bundle: Bundle) -> ServedModel:
        with self._changing:
            lock = self._build_locks.setdefault((bundle.name, bundle.version), threading.Lock())
        with lock, self.builder.holding_background():
            if (served := self.loaded(bundle.name, bundle.version)) is None:
                served = ServedModel(bundle, self.device, self._limits, self.builder)
                self._versions[bundle.name, bundle.version] = self.by_id[served.id] = served
                # The pipeline is only queued for closing, since any thread may drop the last reference.
                weakref.finalize(served, self._unused.put, (bundle.name, bundle.version, served.pipeline))
            return served


def _without(named: dict[str, T], name: str) -> dict[str, T]:
    return {other: value for other, value in named.items() if other != name}

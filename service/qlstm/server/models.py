"""How a version of a model crosses to a worker, and stays loaded for as long as the worker may name it.

The engine sends the `Model` once, and from then on the name and version. A worker that has no more use for a version
says how often it has received it. If it was sent no more often, no message with it is under way, and both forget it.
"""

import gc
import io
import pickle
import weakref
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from qlstm.model import Model
from qlstm.server.channel import resolve_here
from qlstm.sessions.messages import ModelView

Version = tuple[str, str]  # With the model's name first


class SentModels:
    """In the engine process, for one worker."""

    def __init__(self) -> None:
        self._held: dict[Version, ModelView] = {}
        self._times: Counter[Version] = Counter()

    def reduce(self, view: ModelView) -> tuple[Any, ...]:
        version = (view.name, view.version)
        is_new = version not in self._held
        self._held[version] = view
        self._times[version] += 1
        return resolve_here, (version, _describe(view) if is_new else None)

    def resolve(self, version: Version) -> ModelView:
        return self._held[version]

    def release(self, version: Version, times: int) -> bool:
        if self._times[version] != times:
            return False
        del self._held[version], self._times[version]
        return True

    def clear(self) -> None:
        self._held.clear()


def _describe(view: ModelView) -> bytes:
    """A pickle of its own, or the weights would be lent from the arena for as long as the version lasts."""
    pickler = pickle.Pickler(pickled := io.BytesIO(), 5)
    pickler.dispatch_table = {MappingProxyType: lambda mapping: (_read_only, (dict(mapping),))}
    pickler.dump((view.model, view.max_rows))
    return pickled.getvalue()


def _read_only(items: dict[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(items)


@dataclass
class _Received:
    model: Model
    max_rows: int
    times: int = 0
    used: bool = True  # Since the last sweep
    idle_sweeps: int = 0  # In a row, at which something still held its view for no known reason
    released: bool = False


class ReceivedModels:
    """In a worker."""

    def __init__(self) -> None:
        self._received: dict[Version, _Received] = {}
        self._views: weakref.WeakValueDictionary[Version, ModelView] = weakref.WeakValueDictionary()

    def reduce(self, view: ModelView) -> tuple[Any, ...]:
        return resolve_here, ((view.name, view.version),)

    def resolve(self, version: Version, description: bytes | None) -> ModelView | None:
        if description is not None:
            self._received[version] = _Received(*pickle.loads(description))
        received = self._received[version]
        received.times += 1
        received.released = False
        return self.view(version)

    def view(self, version: Version) -> ModelView | None:
        received = self._received.get(version)
        if received is None or received.released:
            return None
        received.used = True
        if (view := self._views.get(version)) is None:
            view = self._views[version] = ModelView(*version, received.model, received.max_rows)
        return view

    def sweep(self, needed: Collection[Version] = ()) -> list[tuple[Version, int]]:
        """The versions to release, each with the times that it was received. The `needed` are known to be in use."""
        idle = {version for version in self._views if version not in needed and not self._received[version].used}
        for version, received in self._received.items():
            received.idle_sweeps = received.idle_sweeps + 1 if version in idle else 0
        # A reference cycle may be all that still holds one. In case it is a long request, each wait is twice the last.
        if any(received.idle_sweeps.bit_count() == 1 for received in self._received.values()):
            gc.collect()
        unused = []
        for version, received in self._received.items():
            if not (received.used or received.released or version in self._views):
                received.released = True
                unused.append((version, received.times))
            received.used = False
        return unused

    def forget(self, version: Version) -> None:
        del self._received[version]

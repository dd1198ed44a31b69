"""Moves an owner's sessions from one version of a model to another."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import numpy as np

from qlstm.model import parse_bundle
from qlstm.sessions import lifecycle
from qlstm.sessions.carrying import check_same_codes, check_same_tokens, takes_same_input
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability import listing
from qlstm.sessions.errors import Conflict
from qlstm.sessions.jobs import Control
from qlstm.sessions.messages import Key, ListedSession, Moved
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import Store
from qlstm.sessions.store.interface import LARGE_BUNDLE_BYTES

_MOVES_AT_ONCE = 1024  # They share a commit, and other requests may have to wait behind them.


class Moves:
    """`find` gives a version that an owner may name, and `restore` any that is loaded or stored."""

    def __init__(
        self,
        catalog: Catalog,
        store: Store,
        queue: JobQueue,
        find: Callable[[str, str | None, str], Awaitable[ServedModel]],
        restore: Callable[[str, str], Awaitable[ServedModel | None]],
    ) -> None:
        self._catalog, self._store, self._queue = catalog, store, queue
        self._find, self._restore = find, restore
        self._running: dict[tuple[str, str], asyncio.Lock] = {}  # By owner and model

    async def wait(self, owner: str, name: str) -> None:
        """Returns once the moves that have begun for this owner and model are over."""
        if (moving := self._running.get((owner, name))) is not None:
            async with moving:
                pass

    async def move(
        self, owner: str, name: str, version: str | None, ids: Sequence[str] | None, real_values: bool = False
    ) -> Moved:
        """Moves these sessions of a model, or with None all, to a version. Those that run it are left alone."""
        self._queue.check_accepting()
        target, moved = await self._target(owner, name, version), 0
        ids = None if ids is None else list(dict.fromkeys(ids))
        async with self._running.setdefault((owner, name), asyncio.Lock()):
            found = await asyncio.to_thread(listing.sessions_of, self._store, owner, name, ids)
            olds = sorted({str(each.version) for each in found} - {target.version})
            # Sessions whose bundle is gone are damaged, and count as missing.
            sources = {old: source for old in olds if (source := await self._restore(name, old)) is not None}
            found = [each for each in found if each.version == target.version or each.version in sources]
            for source in sources.values():
                check_same_tokens(source.model, target.model)
                if not real_values:
                    check_same_codes(source.model, target.model)
            for old, source in sources.items():
                moved += await self._move(owner, [each for each in found if each.version == old], source, target)
        return Moved(target.version, moved, sorted(set(ids or ()) - {each.id for each in found}))

    async def _move(self, owner: str, listed: list[ListedSession], source: ServedModel, target: ServedModel) -> int:
        """Sessions start from their resume points, so that a client which replays misses no output."""
        # The store then keeps this version for a rollback, even if it is unloaded before the next renewal.
        # Saving a large bundle again would stall every step, so the last sweep's renewal must do for that.
        is_large = len(source.bundle.data) > LARGE_BUNDLE_BYTES
        if not (is_large and await asyncio.to_thread(self._store.has_bundle, source.version)):
            await asyncio.to_thread(self._store.put_bundle, source.version, source.bundle.data)
        moved, width = 0, min(_MOVES_AT_ONCE, source.view.max_rows, target.view.max_rows)
        for start in range(0, len(listed), width):
            part = listed[start : start + width]
            keys, tokens = [Key(owner, each.id) for each in part], np.array([each.token for each in part], np.int64)
            perform = partial(lifecycle.move_all, source=source, target=target, tokens=tokens)
            job = Control(keys, perform, tokens, rewinds=True, owner=owner, ids=len(keys), waits=True)
            moved += await self._queue.add(job)
        return moved

    async def _target(self, owner: str, name: str, version: str | None) -> ServedModel:
        """A rollback may also name a version whose sessions have all left it, while the store has its bundle."""
        try:
            return await self._find(name, version, owner)
        except Conflict:
            assert version is not None
            data = await asyncio.to_thread(self._store.get_bundle, version) if version.isalnum() else None
            if data is None or any(each.version == version for each in self._catalog.current.values()):
                raise
            # The store does not know whose bundle it is, so it must at least take this model's input.
            bundle = await asyncio.to_thread(parse_bundle, name, data)
            if not takes_same_input(bundle.model, self._catalog.find(name).model):
                raise
            return await asyncio.to_thread(self._catalog.restore, name, data)

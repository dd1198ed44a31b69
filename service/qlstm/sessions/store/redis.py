"""The store that replicas share: one Redis or Valkey server. redis.lua holds the operations."""

import logging
import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

from qlstm.sessions.store.checksums import checksum, seal, unseal, version_of
from qlstm.sessions.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    LARGE_BUNDLE_BYTES,
    LISTED_BYTES,
    SWEEP_KEYS,
    TOMBSTONE_SECONDS,
    Bounds,
    Claim,
    Counts,
    Listed,
    MissingBundle,
    Record,
    Store,
    Swept,
    UnusableStore,
    Write,
    as_writes,
)
from qlstm.sessions.store.redis_link import OtherFormat, RedisLink, UnsafeServer

log = logging.getLogger(__name__)

FORMAT = 2
# Redis does nothing else while a script runs, so long work goes in parts.
_LIST_KEYS = 128
_UPGRADE_KEYS = 1000
_UPGRADE_BYTES = 16 << 20


class RedisStore(Store):
    shared = True

    def __init__(self, url: str, bounds: Bounds) -> None:
        self._link, self._bounds = RedisLink(url), bounds
        self.location = self._link.location
        try:
            self._upgrade()
        except BaseException as error:
            self.close()
            if isinstance(error, UnsafeServer | OtherFormat):
                raise UnusableStore(str(error)) from None
            raise

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        now = time.time() if now is None else now
        epoch, slots = self._call("claim", list(keys), now, now + CLAIM_SECONDS, now + TOMBSTONE_SECONDS)
        return [
            Claim(epoch, record := _record(key, *slot), False, record is None)
            if isinstance(slot, list)
            else Claim(epoch, None, slot == b"expired", slot == b"damaged")
            for key, slot in zip(keys, slots, strict=True)
        ]

    def commit(
        self,
        writes: Iterable[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        writes = as_writes(writes)
        versions, most = sorted(set(map(itemgetter(2), writes))), self._bounds.answer_bytes
        entries = []
        for key, epoch, version, expires_at, data, answer in writes:
            head = _head(key, version, expires_at, data)
            entries.append((key, epoch, head, data, seal(answer, checksum(head)) if 0 < len(answer) <= most else b""))
        changes = bool(writes or deletes)
        reply = self._call("commit", versions, entries, list(deletes), list(checks), most, replicated=changes)
        if isinstance(reply, bytes):
            raise MissingBundle(reply.decode())
        return {key.decode() for key in reply}

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        until = (time.time() if now is None else now) + BUNDLE_SECONDS
        if len(data) <= LARGE_BUNDLE_BYTES:
            self._call("put_bundle", version, data, until)
            return
        upload = uuid.uuid4().hex
        for start in range(0, len(data), LARGE_BUNDLE_BYTES):
            self._call("add_to_upload", upload, start, data[start : start + LARGE_BUNDLE_BYTES])
        self._call("put_uploaded_bundle", version, upload, until)

    def has_bundle(self, version: str) -> bool:
        return bool(self._call("has_bundle", version))

    def get_bundle(self, version: str) -> bytes | None:
        data: bytes | None = self._call("get_bundle", version)
        if data is None or version_of(data) == version:
            return data
        log.error("The state store's copy of model version %s is damaged", version)
        self._call("drop_bundle", version)
        return None

    def list_sessions(self, owner: str, after: str, limit: int, now: float | None = None) -> list[Listed]:
        now, last = time.time() if now is None else now, f"{owner}/{after}".encode()
        listed: list[Listed] = []
        while last and len(listed) < limit:
            last, slots = self._call("list", owner, last, min(limit - len(listed), _LIST_KEYS), now)
            for name, head, data in slots:
                record = _record(key := name.decode(errors="replace"), head, data)
                listed.append(Listed(key, record._replace(data=data[:LISTED_BYTES]) if record else None))
        return listed

    def peek(self, keys: Sequence[str], now: float | None = None) -> list[Record | None]:
        slots = self._call("peek", list(keys), time.time() if now is None else now)
        found = (_record(key, *slot) if slot else None for key, slot in zip(keys, slots, strict=True))
        return [record._replace(data=record.data[:LISTED_BYTES]) if record else None for record in found]

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        now = time.time() if now is None else now
        arguments = now, SWEEP_KEYS, now + TOMBSTONE_SECONDS, list(keep), now + BUNDLE_SECONDS, *self._bounds
        # A busy server sweeps but need not probe, and must still learn of a new replica or a changed setting.
        expired, more = self._call("sweep", *arguments, inspect=True)
        return Swept([key.decode(errors="replace") for key in expired], bool(more))

    def counts(self) -> Counts:
        expired, bundles, pairs = self._call("counts")
        owners = {owner.decode(errors="replace"): sessions for owner, sessions in pairs}
        return Counts(sum(owners.values()), expired, bundles, owners)

    def probe(self) -> None:
        self._call("probe", replicated=True, inspect=True)

    def close(self) -> None:
        self._link.close()

    def _call(self, operation: str, *arguments: object, **options: bool) -> Any:
        with suppress(OtherFormat):
            return self._link.call(operation, *arguments, **options)
        self._upgrade()  # The server was emptied, or restored from an earlier release's backup.
        return self._link.call(operation, *arguments, **options)

    def _upgrade(self) -> None:
        """Brings an empty database, or one of format 1, to our format. After a crash, the next server finishes it."""
        if (found := self._link.call("begin_upgrade")) != b"%d" % FORMAT:
            raise OtherFormat(
                f"the state store {self.location} has format {found[:20].decode(errors='replace')}, but this qlstm "
                f"reads formats up to {FORMAT}; run the release that wrote it, or give --state another database"
            )
        moved = 0
        while slots := self._link.call("read_old_slots", _UPGRADE_KEYS, _UPGRADE_BYTES):
            moves = [
                (key, kind, due, _head(key.decode(), version.decode(), float(due), data) if kind == b"session" else b"")
                for key, kind, due, version, data in slots
            ]
            self._link.call("move_old_slots", moves)
            moved += len(moves)
        if moved:
            log.info(
                "Upgraded the state store %s to format %d, which earlier releases cannot use", self.location, FORMAT
            )


def _head(key: str, version: str, expires_at: float, data: bytes) -> bytes:
    fields = b"%r %b" % (float(expires_at), version.encode())
    return b"%08x %b" % (checksum(data, checksum(fields + key.encode())), fields)


def _record(key: str, head: bytes | None, data: bytes | None, answer: bytes | None = None) -> Record | None:
    """Returns None if the record is damaged. A damaged answer is treated as dropped."""
    if head is None or data is None:
        return None
    with suppress(ValueError):
        _, expiry, version = head.decode().split(" ", 2)
        if _head(key, version, float(expiry), data) == head:
            return Record(version, float(expiry), data, (answer and unseal(answer, checksum(head))) or b"")
    return None

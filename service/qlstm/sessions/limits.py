"""The limits of a server, which are settings of `qlstm serve`, and how its owners share one."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

MIB = 1 << 20
MAX_TTL = 10**9
_DEVICE_SHARE = 8  # A pool may take an eighth of the device's memory. While it grows, it needs room for two copies.
_FRAME_BYTES = 256 * MIB  # The sessions that one request names may take this much.
_FEWEST_ROWS = 6  # A pool must fit a fork or a sequence, with its spare rows.


class Footprint(NamedTuple):
    """The size of one session of a model, and of its device's memory, in bytes."""

    row: int  # While it is resident
    record: int  # While it is parked or being saved, at most
    device_memory: int
    largest_buffer: int


_SMALLEST_FOOTPRINT = Footprint(1, 1, 1 << 62, 1 << 62)  # With this footprint, no limit in bytes is ever reached.


class Quota(NamedTuple):
    """What the limits come to for one model version, in sessions."""

    resident: int
    spare_rows: int  # Extra pool rows, to which work in progress writes
    max_rows: int  # The most that one request may name. A sequence takes two spare rows for each.
    held: int  # The most that streams may hold, resident or parked


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_sessions: int = field(default=131072, metadata={"help": "open sessions, over all models", "most": 1 << 24})
    max_resident: int = field(default=131072, metadata={"help": "sessions of a model on the device", "most": 1 << 24})
    max_resident_bytes: int | None = field(
        default=None, metadata={"help": "a model's state pool (default: an eighth of the device's memory)"}
    )
    max_parked_bytes: int = field(default=4096 * MIB, metadata={"help": "a model's parked sessions in host memory"})
    session_ttl: int = field(
        default=86400, metadata={"help": "seconds until an unused session expires", "most": MAX_TTL}
    )
    max_steps: int = field(default=1_000_000, metadata={"help": "steps in one request"})
    max_body_bytes: int = field(default=64 * MIB, metadata={"help": "size of one request body"})
    max_queue: int = field(default=8192, metadata={"help": "requests accepted and not yet answered", "most": 1 << 20})
    max_queue_bytes: int = field(default=512 * MIB, metadata={"help": "input and output of those requests"})
    max_answer_bytes: int = field(default=256 * MIB, metadata={"help": "answers to sequences, kept for retries"})
    max_connections: int = field(default=8192, metadata={"help": "open connections, streams too", "most": 1 << 20})
    max_streams: int | None = field(
        default=None, metadata={"help": "sessions on streams, past which new ones are refused (default: as measured)"}
    )
    max_request_seconds: int = field(default=60, metadata={"help": "time for a request to arrive whole"})

    def quota(self, footprint: Footprint) -> Quota:
        return _quota(self, footprint)

    @property
    def max_rows(self) -> int:
        """The most sessions that one request may name, however small they are."""
        return self.quota(_SMALLEST_FOOTPRINT).max_rows

    @property
    def queued_ids(self) -> int:
        """The most session ids in all queued requests. Each owner's share is large enough for the widest request."""
        return 2 * (self.max_queue + self.max_rows)

    @property
    def slots(self) -> int:
        """The size of the session table, which holds open sessions and those that queued requests name."""
        return self.max_sessions + self.queued_ids


@lru_cache(maxsize=1024)
def _quota(limits: Limits, footprint: Footprint) -> Quota:
    budget = min(limits.max_resident_bytes or footprint.device_memory // _DEVICE_SHARE, footprint.largest_buffer)
    rows = max(budget // footprint.row - 1, _FEWEST_ROWS)  # One row holds the fresh state.
    resident = min(limits.max_resident, limits.max_sessions)
    spare = min(max(2 * resident, 64), 16384, max(min(rows // 3, 2 * _FRAME_BYTES // footprint.record), 4))
    resident = min(resident, rows - spare)
    max_rows = spare // 2 if resident == limits.max_sessions else min(spare // 2, resident)
    return Quota(resident, spare, max_rows, resident + limits.max_parked_bytes // footprint.record)


class Shares:
    """Half of the limit is reserved, in equal parts, for the owners. The other half goes to whoever asks first.

    A single owner can take everything. Whoever is not among `owners` has no reserve.
    """

    def __init__(self, limit: int, owners: Collection[str]) -> None:
        self.limit = limit
        self._owners = frozenset(owners)
        self._reserve = limit // (2 * len(self._owners)) if len(self._owners) > 1 else 0
        self.reset({})

    def reset(self, used: Mapping[str, int]) -> None:
        """Replaces what every owner uses with a new count."""
        self.used = 0
        self._used: dict[str, int] = {}
        self._unused_reserves = self._reserve * len(self._owners)
        for owner, amount in used.items():
            self.add(owner, amount)

    def used_by(self, owner: str) -> int:
        return self._used.get(owner, 0)

    def room(self, owner: str) -> int:
        """How much more this owner may take."""
        free, own = self.limit - self.used, self._unused_reserve(owner)
        return max(min(free, max(free - self._unused_reserves + own, own)), 0)

    def most(self, owner: str) -> int:
        """What this owner could take of an idle server. Waiting never makes room for more."""
        return self.limit - self._reserve * (len(self._owners) - (owner in self._owners))

    def add(self, owner: str, amount: int) -> None:
        """Counts what an owner takes or, if negative, gives back. It checks nothing."""
        self._unused_reserves -= self._unused_reserve(owner)
        self._used[owner] = self.used_by(owner) + amount
        self._unused_reserves += self._unused_reserve(owner)
        self.used += amount

    def _unused_reserve(self, owner: str) -> int:
        return max(self._reserve - self.used_by(owner), 0) if owner in self._owners else 0

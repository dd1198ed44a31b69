"""What every state store offers. A key is OWNER/ID, records are opaque here, and times are Unix seconds."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from qlstm.errors import QlstmError

# How long a claim on a key without a session stays good when no write follows it.
CLAIM_SECONDS = 600
# How long an expired session can say that it expired. After that it is merely absent.
TOMBSTONE_SECONDS = 7 * 86400
# How long a bundle without sessions outlives its last `put_bundle`, or the last `sweep` that kept it.
BUNDLE_SECONDS = 3600
# The most keys that one sweep handles, so that commits never wait long behind it.
SWEEP_KEYS = 5000
# The version of a record that is no session: it needs no bundle, is not counted, and leaves no tombstone.
NO_VERSION = ""
# How much of a record's data a listing gives.
LISTED_BYTES = 512
# How much of an answer one call of `write_ahead` writes.
PART_BYTES = 256 << 10
# A larger bundle takes long to save, so it is saved before it is served, and goes to Redis in parts of this size.
LARGE_BUNDLE_BYTES = 8 << 20
# An answer that was written ahead is dropped if no commit takes it within this time after its last part.
PARTIAL_ANSWER_SECONDS = 10


class StoreUnavailable(QlstmError):
    """A call that failed. It applied whole or not at all, but after a timeout nobody knows which."""

    status = 503
    code = "store_unavailable"


class MissingBundle(StoreUnavailable):
    """A commit that applied nothing, since the store lacks a write's bundle: put it again."""

    def __init__(self, version: str) -> None:
        super().__init__(f"the state store lacks the bundle of model version {version}; try again")
        self.version = version

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.version,)


class UnusableStore(QlstmError):
    """A location that cannot be opened as a store until its operator changes something."""

    code = "unusable_store"


class Bounds(NamedTuple):
    """Past these, the store drops its oldest answers and forgets the keys that expired first."""

    answer_bytes: int
    expired: int


class Record(NamedTuple):
    """`answer` is the kept output of a request of several steps. It is empty once the store has dropped it."""

    version: str
    expires_at: float
    data: bytes
    answer: bytes = b""


class Claim(NamedTuple):
    """A key's new epoch, and its session if it has one. `expired` says that it had one that expired.

    A damaged session has no record. It still counts as a session, and the epoch can delete or overwrite it.
    """

    epoch: int
    record: Record | None
    expired: bool
    damaged: bool = False


class Write(NamedTuple):
    key: str
    epoch: int
    version: str
    expires_at: float
    data: bytes
    answer: bytes | memoryview = b""


class Listed(NamedTuple):
    """The record is None for a damaged session. Otherwise it has LISTED_BYTES of data at most, and no answer."""

    key: str
    record: Record | None


class Swept(NamedTuple):
    """The keys whose sessions a sweep expired, and whether another sweep would find more to do at once."""

    expired: list[str]
    more: bool


class Counts(NamedTuple):
    sessions: int
    expired: int
    bundles: int
    owners: dict[str, int]  # The sessions of each owner that has any


def owner_of(key: str) -> str:
    return key.partition("/")[0]


def memory_identity(data: bytes | memoryview) -> tuple[int, int]:
    """An address and a size: the same for all views of the same memory."""
    return np.frombuffer(data, np.uint8).ctypes.data, len(data)


def as_writes(given: Iterable[Write]) -> list[Write]:
    """Gives an empty answer to the plain tuples that end with their data."""
    writes = list(given)
    if min(map(len, writes), default=len(Write._fields)) == len(Write._fields):
        return writes
    return [write if len(write) == len(Write._fields) else Write(*write) for write in writes]


class Store(ABC):
    """Calls block, are safe from several threads, and are each one transaction. A failure raises StoreUnavailable.

    Whoever holds a key's latest epoch may change it. Epochs are positive, fit an int64, and never repeat for a key.
    """

    # Whether other processes may claim sessions. If not, checks can be left out.
    shared: bool
    # Where the store is, for messages: never with a password.
    location: str

    @abstractmethod
    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        """Raises the epoch of each key, with or without a session, and reads it. A session past its time expires."""

    @abstractmethod
    def commit(
        self,
        writes: Iterable[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        """Applies what carries its key's latest epoch, and returns the other keys: those that were fenced out.

        Deletes and checks are (key, epoch). Every epoch is compared before anything changes; then the writes apply in
        order, and then the deletes. A delete and an expiry both end the epoch, so the key must be claimed again.
        Plain tuples do as writes. Each write's bundle must be in the store, or MissingBundle is raised.
        A write replaces its key's answer too. What applied is synced to disk when this returns.
        """

    def write_ahead(self, answer: memoryview) -> bool:
        """Writes the next part of a long answer, so that its commit is short. True once there is no more to write.

        That commit must come soon, with a view of the same memory. It writes whatever is lacking, so this is optional.
        """
        return True

    @abstractmethod
    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        """Keeps a bundle while a session uses it, and for BUNDLE_SECONDS at least. Synced when this returns."""

    @abstractmethod
    def has_bundle(self, version: str) -> bool:
        """Reads none of it, so it may be damaged."""

    @abstractmethod
    def get_bundle(self, version: str) -> bytes | None:
        """A bundle that does not hash to its version is dropped, so that the next write asks for it again."""

    @abstractmethod
    def list_sessions(self, owner: str, after: str, limit: int, now: float | None = None) -> list[Listed]:
        """An owner's unexpired sessions whose ids follow the id `after`, in order. It claims none."""

    @abstractmethod
    def peek(self, keys: Sequence[str], now: float | None = None) -> list[Record | None]:
        """Each key's record as a listing gives it, or None where it has no whole, unexpired one. It claims none."""

    @abstractmethod
    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        """Expires sessions, and drops old tombstones, unused claims and unused bundles.

        `keep` names the versions that the caller still serves, whose bundles stay for another BUNDLE_SECONDS.
        """

    @abstractmethod
    def counts(self) -> Counts:
        """This is quick however many sessions there are."""

    @abstractmethod
    def probe(self) -> None:
        """Raises StoreUnavailable unless a small write commits."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""What bounds the memory of a server. Each field is a setting of `qlstm serve`."""

from dataclasses import dataclass, field

MIB = 1 << 20
MAX_TTL = 10**9


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_sessions: int = field(default=131072, metadata={"help": "open sessions, over all models", "most": 1 << 24})
    max_resident: int = field(default=32768, metadata={"help": "sessions of a model on the device", "most": 1 << 24})
    session_ttl: int = field(
        default=86400, metadata={"help": "seconds until an unused session expires", "most": MAX_TTL}
    )
    max_steps: int = field(default=1_000_000, metadata={"help": "steps in one request"})
    max_body_bytes: int = field(default=64 * MIB, metadata={"help": "size of one request body"})
    max_queue: int = field(default=8192, metadata={"help": "requests accepted and not yet answered", "most": 1 << 20})
    max_queue_bytes: int = field(default=512 * MIB, metadata={"help": "input and output of those requests"})
    max_answer_bytes: int = field(default=256 * MIB, metadata={"help": "answers to sequences, kept for retries"})
    max_connections: int = field(default=8192, metadata={"help": "open connections, streams too", "most": 1 << 20})
    max_request_seconds: int = field(default=60, metadata={"help": "time for a request to arrive whole"})

    @property
    def resident(self) -> int:
        return min(self.max_resident, self.max_sessions)

    @property
    def spare_rows(self) -> int:
        """Rows of each pool beyond one per resident session. Work in progress writes to them."""
        return min(max(2 * self.resident, 64), 16384)

    @property
    def max_rows(self) -> int:
        """Sessions that one request may name. A sequence takes two spare rows for each."""
        rows = self.spare_rows // 2
        return rows if self.resident == self.max_sessions else min(rows, self.resident)

    @property
    def queued_ids(self) -> int:
        """Session ids in the requests that wait. Any owner's share of them fits the widest request."""
        return 2 * (self.max_queue + self.max_rows)

    @property
    def slots(self) -> int:
        """Sessions that are open, or that waiting requests name."""
        return self.max_sessions + self.queued_ids

"""What `qlstm serve` was told."""

from dataclasses import dataclass
from pathlib import Path

from qlstm.api.access import Access
from qlstm.api.transport.tls import Certificate
from qlstm.sessions.limits import Limits


@dataclass(frozen=True, kw_only=True)
class Settings:
    folder: Path
    host: str
    port: int
    device: str | None
    kernels: str | None
    state: str | None
    workers: int | None
    limits: Limits
    access: Access
    allow_anonymous: bool
    drain_delay: int
    log_format: str
    tls: Certificate | None = None

"""What `qlstm serve` was told, and what each worker process is told when it starts."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn

from qlstm.api.access import Access, read_keys
from qlstm.errors import InvalidInput
from qlstm.server.process import memory_file
from qlstm.sessions.limits import Limits


class Certificate:
    """A TLS certificate and key. Workers get the bytes that were checked here, and never read the files."""

    def __init__(self, certificate: Path, key: Path) -> None:
        self.files, self._pem = (certificate, key), (certificate.read_bytes(), key.read_bytes())
        self.context = load_certificate(certificate, key)
        if self._pem != (certificate.read_bytes(), key.read_bytes()):
            raise InvalidInput(f"{certificate} or {key} changed while it was read; try again")

    def __getstate__(self) -> tuple[bytes, bytes]:
        return self._pem

    def __setstate__(self, pem: tuple[bytes, bytes]) -> None:
        files = [memory_file(0) for _ in pem]  # OpenSSL reads only files.
        for file, text in zip(files, pem, strict=True):
            os.write(file, text)
        self.context, self._pem = load_certificate(*(Path(f"/dev/fd/{file}") for file in files)), pem
        for file in files:
            os.close(file)


def load_certificate(certificate: Path, key: Path) -> ssl.SSLContext:
    def refuse_password() -> NoReturn:  # OpenSSL would ask on the terminal, and a service has none.
        raise InvalidInput(f"the TLS key {key} is encrypted; `openssl pkey -in {key} -out plain.key` decrypts it")

    for path in (certificate, key):
        path.open("rb").close()  # OpenSSL's own error names no file.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(certificate)
    except ssl.SSLError:
        raise InvalidInput(f"{certificate} holds no certificate; expected PEM, with BEGIN CERTIFICATE") from None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    # A client that reads a ticket on one thread while it writes on another, as websockets does, can lose that write.
    context.num_tickets = 0
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise InvalidInput(f"the TLS key {key} does not belong to the first certificate in {certificate}") from None
        if error.reason in (None, "PEM_LIB"):
            raise InvalidInput(f"{key} holds no private key; expected PEM, with BEGIN PRIVATE KEY") from None
        raise InvalidInput(f"OpenSSL refuses the certificate {certificate}: {error.reason}") from None
    return context


class KeySources(NamedTuple):
    given: list[str]
    file: Path | None
    allowed_hosts: list[str]

    def read(self) -> Access:
        """A file without a key is an error, so a server that has keys can never come to have none."""
        return Access(self.given + (read_keys(self.file) if self.file else []), self.allowed_hosts)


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
    keys: KeySources
    access: Access  # What `keys` gave when they were last read
    allow_anonymous: bool
    drain_delay: int
    call_grace: int
    log_format: str
    log_level: str
    tls: Certificate | None = None


class Assignment(NamedTuple):
    settings: Settings
    owners: list[str]  # The board's columns, which are the owners at the server's start
    worker: int  # Its row of the board
    # The rest are file descriptors.
    board: int
    channel: int
    handover: int
    arenas: tuple[int, int]  # The shared memory that the worker writes, and that which the engine writes

"""Decides who may use the server: an owner with an API key or, if there are no keys, anyone but another site's page."""

import hashlib
import hmac
import ipaddress
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from qlstm.errors import InvalidInput, QlstmError

log = logging.getLogger(__name__)

ANONYMOUS = ""  # The owner of every session on a server without keys
OWNER = "qlstm.owner"  # In the ASGI scope of a request that has been let in
ADVISED_KEY_LENGTH = 16
_ENTRY = re.compile(r"(?:(?P<owner>[A-Za-z0-9_.-]{1,64}):)?(?P<key>[A-Za-z0-9_.~+/=-]{1,512})")


class Unauthorized(QlstmError):
    status = 401
    code = "unauthorized"


class Forbidden(QlstmError):
    status = 403
    code = "forbidden"


class Access:
    """Each of `keys` is `KEY` or `OWNER:KEY`. No error or log line shows a key."""

    def __init__(self, keys: Iterable[str] = (), allowed_hosts: Iterable[str] = ()) -> None:
        self._hosts = {_host_name(host.rpartition("://")[2]) for host in allowed_hosts} - {""}
        self._owners: dict[bytes, str] = {}
        for number, entry in enumerate(keys, 1):
            if not (parts := _ENTRY.fullmatch(entry)):
                raise InvalidInput(
                    f"API key {number} is malformed; expected KEY or OWNER:KEY, with letters, digits and _.- in the "
                    "owner, and those or ~+/= in the key"
                )
            key = parts["key"].encode()
            owner = parts["owner"] or _derived_owner(key)
            if len(key) < ADVISED_KEY_LENGTH:
                log.warning("The API key of %s is short enough to guess; `openssl rand -hex 24` makes one", owner)
            # A client that shares the server's QLSTM_API_KEY sends the whole entry.
            for form in (key, entry.encode()):
                if self._owners.setdefault(hashlib.sha256(form).digest(), owner) != owner:
                    raise InvalidInput(f"API key {number} is also given for another owner; expected one owner a key")

    @property
    def owners(self) -> list[str]:
        return sorted(set(self._owners.values()))

    @property
    def needs_key(self) -> bool:
        return bool(self._owners)

    def admit(self, headers: Mapping[bytes, bytes], key: object = None) -> str:
        """The owner for whom a request acts. `key` is from a stream's first message, and wins over the header."""
        if not self._owners:
            self.check_site(headers)
            return ANONYMOUS
        if (digest := key_digest(headers, key)) is None:
            raise Unauthorized("this server needs an API key; expected the header `Authorization: Bearer KEY`")
        if (owner := self.owner_of(digest)) is None:
            raise Unauthorized("the API key is not one of this server's")
        return owner

    def owner_of(self, digest: bytes) -> str | None:
        found = [owner for known, owner in self._owners.items() if hmac.compare_digest(known, digest)]
        return found[0] if found else None

    def check_site(self, headers: Mapping[bytes, bytes]) -> None:
        """Refuses other sites' pages, which can make a browser call a local server, directly or by DNS rebinding."""
        if self._owners:
            return  # A browser never adds an API key by itself.
        host = headers.get(b"host", b"localhost").decode("latin-1").lower()
        name = _host_name(host)
        if not (_is_fixed(name) or name in self._hosts or "*" in self._hosts):
            raise Forbidden(
                f"Host is {host[:100]!r}; without an API key the server expects localhost, an IP address "
                "or a name in --allowed-hosts",
                code="forbidden_host",
            )
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            site = origin.partition("://")[2]
            if site != host and _host_name(site) not in self._hosts - {"*"}:
                raise Forbidden(
                    f"Origin is {origin[:100]!r}; without an API key the server expects its own pages, "
                    "or those of a name in --allowed-hosts",
                    code="forbidden_origin",
                )


def key_digest(headers: Mapping[bytes, bytes], key: object = None) -> bytes | None:
    """The hash of the key that a request shows, if it shows one."""
    if key is None:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return None
    else:
        token = key.encode(errors="replace") if isinstance(key, str) else b""
    return hashlib.sha256(token.strip()).digest()


def read_keys(path: Path) -> list[str]:
    """Reads one key from each line. An empty file is an error, since it would leave the server open to all."""
    lines = [line.strip() for line in path.read_text("utf-8-sig", errors="replace").splitlines()]
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise InvalidInput(f"{path} holds no API key; expected KEY or OWNER:KEY on each line")


def _derived_owner(key: bytes) -> str:
    """Derives an owner's name from a key. The hash is slow, since the name appears in the log and the store."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", key, b"qlstm owner", 100_000).hex()[:20]


def _host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def _is_fixed(name: str) -> bool:
    """Whether no DNS record can change where this name leads."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True

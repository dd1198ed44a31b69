"""The store that replicas share: one Redis or Valkey server. redis.lua holds the operations."""

import re
import time
from collections.abc import Collection, Sequence
from importlib.resources import files
from operator import itemgetter
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgpack
from redis import ConnectionPool, Redis, RedisError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from qlstm.sessions.store.interface import (
    BUNDLE_SECONDS,
    CLAIM_SECONDS,
    SWEEP_KEYS,
    TOMBSTONE_SECONDS,
    Claim,
    Counts,
    MissingBundle,
    Record,
    Store,
    StoreUnavailable,
    Swept,
    UnusableStore,
    Write,
)

FORMAT = 1
FORMAT_KEY = "qlstm:format"
_TIMEOUT_SECONDS = 5
_URL_OPTIONS = (
    "socket_timeout",
    "socket_connect_timeout",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "persistence",
)


class RedisStore(Store):
    shared = True

    def __init__(self, url: str) -> None:
        options = _options(url)
        needs_log = options.pop("persistence", None) != "optional"
        address = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}/{options.get('db', 0)}"
        self.location = f"{url.partition('://')[0].lower()}://{address}"
        self._password = options.get("password")
        # No retries: a call that timed out may yet apply, and only its caller knows what to do about that.
        self._redis = Redis.from_pool(ConnectionPool(**options, protocol=2, retry=Retry(NoBackoff(), 0)))
        self._script = self._redis.register_script((files(__package__) / "redis.lua").read_text())
        try:
            self._check_server(needs_log)
        except BaseException:
            self.close()
            raise

    def claim(self, keys: Sequence[str], now: float | None = None) -> list[Claim]:
        now = time.time() if now is None else now
        epoch, slots = self._call("claim", list(keys), now, now + CLAIM_SECONDS, now + TOMBSTONE_SECONDS)
        return [
            Claim(epoch, Record(slot[0].decode(), float(slot[1]), slot[2]), False)
            if isinstance(slot, list)
            else Claim(epoch, None, slot == b"expired")
            for slot in slots
        ]

    def commit(
        self,
        writes: Sequence[Write] = (),
        deletes: Sequence[tuple[str, int]] = (),
        checks: Sequence[tuple[str, int]] = (),
    ) -> set[str]:
        versions = sorted(set(map(itemgetter(2), writes)))
        reply = self._call("commit", versions, list(writes), list(deletes), list(checks))
        if isinstance(reply, bytes):
            raise MissingBundle(reply.decode())
        return {key.decode() for key in reply}

    def put_bundle(self, version: str, data: bytes, now: float | None = None) -> None:
        self._call("put_bundle", version, data, (time.time() if now is None else now) + BUNDLE_SECONDS)

    def get_bundle(self, version: str) -> bytes | None:
        data: bytes | None = self._call("get_bundle", version)
        return data

    def sweep(self, now: float | None = None, keep: Collection[str] = ()) -> Swept:
        now = time.time() if now is None else now
        expired, seen = self._call("sweep", now, SWEEP_KEYS, now + TOMBSTONE_SECONDS, list(keep), now + BUNDLE_SECONDS)
        return Swept([key.decode() for key in expired], seen == SWEEP_KEYS)

    def counts(self) -> Counts:
        return Counts(*self._call("counts"))

    def close(self) -> None:
        self._redis.close()

    def _call(self, operation: str, *arguments: object) -> Any:
        # One packed argument costs far less than thousands. Lua's msgpack has strings, but no binary type.
        packed = msgpack.packb(arguments, use_bin_type=False)
        try:
            return self._script(args=(operation, packed))
        except RedisError as error:
            raise StoreUnavailable(f"the state store failed: {self._describe(error)}") from None

    def _check_server(self, needs_log: bool) -> None:
        try:
            if problem := _unsafe_setting(self._redis.info(), needs_log):
                raise UnusableStore(f"the state store {self.location} {problem}")
            found = self._redis.get(FORMAT_KEY) or self._redis.set(FORMAT_KEY, FORMAT, nx=True, get=True)
        except RedisError as error:
            raise StoreUnavailable(f"cannot use the state store {self.location}: {self._describe(error)}") from None
        if isinstance(found, bytes) and found != b"%d" % FORMAT:
            raise UnusableStore(
                f"the state store {self.location} has format {found[:20].decode(errors='replace')}, but this qlstm "
                f"reads format {FORMAT}; run the release that wrote it, or give --state another database"
            )

    def _describe(self, error: RedisError) -> str:
        # A server that does not know a command quotes its arguments.
        return str(error).replace(self._password, "***") if self._password else str(error)


def _options(url: str) -> dict[str, Any]:
    """Never quotes the URL: a password with an unescaped / ? or # ends up in any part of it."""
    problem = UnusableStore(
        "the state store's URL is malformed; expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// "
        f"for TLS, with the password percent-encoded and no options but {', '.join(_URL_OPTIONS)}"
    )
    try:
        parts = urlsplit(url)
        options: dict[str, Any] = parse_url(url)  # type: ignore[no-untyped-call]
    except ValueError:
        raise problem from None
    allowed = {name for name in _URL_OPTIONS if parts.scheme == "rediss" or not name.startswith("ssl_")}
    if (
        parts.scheme not in ("redis", "rediss")
        or not re.fullmatch(r"/?\d*", parts.path + parts.fragment)
        or "@" in parts.query
        or not parse_qs(parts.query).keys() <= allowed
    ):
        raise problem
    return {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS} | options


def _unsafe_setting(info: Any, needs_log: bool) -> str | None:
    """What about a server would lose sessions in silence, or keep it from holding them."""
    if int(str(info["redis_version"]).split(".")[0]) < 7:
        return f"is Redis {info['redis_version']}; expected Redis 7 or later, or Valkey"
    if info.get("cluster_enabled") or info["role"] != "master":
        return "is a replica or part of a cluster; expected a single primary"
    if info["maxmemory_policy"].startswith("allkeys"):
        return f"would evict sessions under its maxmemory-policy {info['maxmemory_policy']}; set that to noeviction"
    if needs_log and not info.get("aof_enabled"):
        return (
            "keeps no append-only file, so its restart would lose sessions or set them back; start it with "
            "`--appendonly yes`, or accept that by adding ?persistence=optional to the URL"
        )
    return None

"""Connections to Redis or Valkey. They are made only to a primary whose settings cannot lose sessions."""

import re
from contextlib import suppress
from importlib.resources import files
from typing import Any
from urllib.parse import parse_qs, urlsplit

import msgpack
from redis import ConnectionPool, RedisError
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import NoScriptError, ReadOnlyError, ResponseError
from redis.retry import Retry

from qlstm.sessions.store.interface import StoreUnavailable, UnusableStore

_TIMEOUT_SECONDS = 5
_URL_OPTIONS = (
    "socket_timeout",
    "socket_connect_timeout",
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "persistence",
    "replicas",
)
_PERSISTENCE = ("synced", "unsynced", "optional")


class UnsafeServer(StoreUnavailable):
    """A server whose settings or role would lose sessions."""


class OtherFormat(StoreUnavailable):
    """A call that did nothing, since the database is empty or in another format."""


class RedisLink:
    def __init__(self, url: str) -> None:
        options = _options(url)
        self._persistence = options.pop("persistence", "synced")
        self._chosen_replicas = options.pop("replicas", None)
        self._replicas = 0  # A commit counts once this many replicas have it.
        self._wait_milliseconds = max(1, int(options["socket_timeout"] * 500))
        address = f"{options.get('host', 'localhost')}:{options.get('port', 6379)}/{options.get('db', 0)}"
        self.location = f"{url.partition('://')[0].lower()}://{address}"
        self._password = options.get("password")
        self._script, self._digest = (files(__package__) / "redis.lua").read_text(), b""
        # No retries: a call that timed out may yet apply, and only its caller knows what to do about that.
        retry = Retry(NoBackoff(), 0)
        self._pool = ConnectionPool(**options, protocol=2, retry=retry, redis_connect_func=self._on_connect)

    def call(self, operation: str, *arguments: object, replicated: bool = False, inspect: bool = False) -> Any:
        """Runs an operation of redis.lua. `inspect` first looks at the server's settings again."""
        # One packed argument costs far less than thousands. Lua's msgpack has strings, but no binary type.
        packed = msgpack.packb(arguments, use_bin_type=False)
        try:
            with suppress(ReadOnlyError, NoScriptError):
                return self._run(operation, packed, replicated, inspect)
            # Nothing applied, and a new connection looks the name up again, which may now lead to a new primary.
            return self._run(operation, packed, replicated, inspect)
        except RedisError as error:
            if str(error).startswith("OTHERFORMAT"):
                raise OtherFormat(f"the state store {self.location} changed its format") from None
            # A server that does not know a command quotes its arguments.
            cause = str(error).replace(self._password, "***") if self._password else str(error)
            raise StoreUnavailable(f"the state store {self.location} failed: {cause}") from None

    def close(self) -> None:
        self._pool.disconnect()

    def _run(self, operation: str, packed: bytes, replicated: bool, inspect: bool) -> Any:
        connection: Any = self._pool.get_connection()
        try:
            if inspect:
                self._inspect(connection)
            reply = _ask(connection, "EVALSHA", self._digest, 0, operation, packed)
            needed = self._replicas if replicated else 0
            if needed and (reached := _ask(connection, "WAIT", needed, self._wait_milliseconds)) < needed:
                raise RedisError(f"a commit reached {reached} of its replicas in time; expected {needed}")
            return reply
        except BaseException:
            # The idle connections lead to the same server, which may be a primary no longer.
            connection.disconnect()
            self._pool.disconnect(inuse_connections=False)
            raise
        finally:
            self._pool.release(connection)

    def _on_connect(self, connection: Any) -> None:
        try:
            connection.on_connect()
            self._inspect(connection)
            self._digest = _ask(connection, "SCRIPT", "LOAD", self._script)
        except BaseException:
            connection.disconnect()
            raise

    def _inspect(self, connection: Any) -> None:
        info = dict(re.findall(r"^(\w+):(.*?)\r$", _ask(connection, "INFO").decode(errors="replace"), re.MULTILINE))
        if "maxmemory_policy" not in info:  # A managed service or a proxy may leave out any field.
            info["maxmemory_policy"] = _setting(connection, "maxmemory-policy")
        problem = _unsafe_setting(info, needs_log=self._persistence != "optional")
        if not problem and self._persistence == "synced":
            problem = _unsynced_setting(connection)
        if problem:
            raise UnsafeServer(f"the state store {self.location} {problem}")
        has_replica = any("state=online" in value for name, value in info.items() if name.startswith("slave"))
        self._replicas = int(has_replica if self._chosen_replicas is None else self._chosen_replicas)


def _ask(connection: Any, *command: object) -> Any:
    connection.send_command(*command)
    return connection.read_response()


def _setting(connection: Any, name: str) -> str:
    """The setting's value, which is empty if the server does not show it."""
    with suppress(ResponseError):
        if found := _ask(connection, "CONFIG", "GET", name):
            return str(found[1].decode())
    return ""


def _options(url: str) -> dict[str, Any]:
    """Never quotes the URL: a password with an unescaped / ? or # ends up in any part of it."""
    problem = UnusableStore(
        "the state store's URL is malformed; expected redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// "
        f"for TLS, with the password percent-encoded and no options but {', '.join(_URL_OPTIONS)}; "
        f"persistence is one of {', '.join(_PERSISTENCE)}, and replicas is a number"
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
        or options.get("persistence", "synced") not in _PERSISTENCE
        or not re.fullmatch(r"[0-9]{1,3}", options.get("replicas", "0"))
    ):
        raise problem
    return {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS} | options


def _unsafe_setting(info: dict[str, str], needs_log: bool) -> str | None:
    """Names a setting that would silently lose sessions, or keep the server from storing them."""
    if re.match(r"[0-6]\.", info.get("redis_version", "")):
        return f"is Redis {info['redis_version']}; expected Redis 7 or later, or Valkey"
    if info.get("cluster_enabled") == "1" or info.get("role", "master") != "master":
        return "is a replica or part of a cluster; expected a single primary"
    if info["maxmemory_policy"].startswith("allkeys"):
        return f"would evict sessions under its maxmemory-policy {info['maxmemory_policy']}; set that to noeviction"
    if needs_log and info.get("aof_enabled") != "1":
        return (
            "keeps no append-only file, so its restart would lose sessions or set them back; start it with "
            "`--appendonly yes --appendfsync always`, or accept that by adding ?persistence=optional to the URL"
        )
    return None


def _unsynced_setting(connection: Any) -> str | None:
    """Names a setting that would let a server answer before a write is on its disk."""
    otherwise = "or accept that power loss can set sessions back by adding ?persistence=unsynced to the URL"
    for name, safe in (("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no")):
        if not (found := _setting(connection, name)):
            return f"does not show whether it syncs each write; allow this user CONFIG GET, {otherwise}"
        if found != safe:
            return f"answers before a write is synced, with {name} {found}; set that to {safe}, {otherwise}"
    return None

"""The open sockets: whose they are, how many each owner may have, and which must go to make room."""

import asyncio
from collections.abc import Callable, Iterator
from typing import Protocol

from qlstm.api.transport.board import Board, Counted, Tally
from qlstm.errors import QlstmError
from qlstm.sessions.errors import Overloaded

PEER = "qlstm.peer"  # In the ASGI scope of every request and stream
SPARE_CONNECTIONS = 64  # Allowed beyond the limit for sockets that have shown no key, such as probes
_NO_OWNER = ""  # No key's owner has this name


class TooManyConnections(Overloaded):
    code = "too_many_connections"


class RequestTimeout(QlstmError):
    status = 408
    code = "request_timeout"


class Handler(Protocol):
    """What handles a socket now: the TLS handshake, HTTP or a stream."""

    def check_progress(self, now: float) -> None:
        """Ends the connection if it has waited too long for its client."""

    def evict(self) -> None:
        """Ends the connection at once."""


class _NoHandler:
    def check_progress(self, now: float) -> None:
        pass

    def evict(self) -> None:
        pass


_NO_HANDLER = _NoHandler()


class Peer:
    """One socket, from its accept to its end."""

    def __init__(self, socket: asyncio.Transport, handler: Handler) -> None:
        self.socket = socket  # The raw socket, below any TLS
        self.transport = socket  # The TLS transport, if there is one
        self.handler = handler  # `Peers.remove` clears it.
        self.owner: str | None = None  # The owner of its latest authorized request
        self.address = ""  # The client's, or its proxy's
        self.request_id = self.key_digest = b""  # Of a stream or call
        self.gone = self.is_stream = False
        self.on_gone: Callable[[], object] | None = None

    @property
    def unsent(self) -> int:
        is_wrapped = self.transport is not self.socket and not self.transport.is_closing()
        return self.socket.get_write_buffer_size() + (self.transport.get_write_buffer_size() if is_wrapped else 0)


class Peers:
    """A socket counts for an owner from its first authorized request. Before, it may be closed to make room."""

    def __init__(self, limit: int, board: Board) -> None:
        self._shares = Tally(board, Counted.CONNECTIONS, limit)
        self._sockets, self._streams = Tally(board, Counted.SOCKETS), Tally(board, Counted.STREAMS)
        # Each worker keeps some spare sockets, so anonymous clients of other workers cannot shut its own out.
        self._own_spare = max(SPARE_CONNECTIONS // len(board.counts), 1)
        self._all: set[Peer] = set()
        self._anonymous: dict[Peer, None] = {}  # The oldest first

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Peer]:
        return iter(list(self._all))

    def add(self, peer: Peer) -> None:
        self._all.add(peer)
        self._anonymous[peer] = None
        self._sockets.add(_NO_OWNER, 1)
        self._make_room()

    def note_stream(self, peer: Peer) -> None:
        if not (peer.gone or peer.is_stream):
            peer.is_stream = True
            self._streams.add(_NO_OWNER, 1)

    def admit(self, peer: Peer, owner: str) -> None:
        """A proxy's connection carries several owners' requests in turn, and counts for the latest."""
        if peer.owner == owner or peer.gone:
            return
        self._make_anonymous(peer)
        self._shares.add(owner, 1)
        if not self._shares.room(owner, counted=1):
            self._shares.add(owner, -1)
            raise self.refusal()
        peer.owner = owner
        del self._anonymous[peer]

    def remove(self, peer: Peer) -> None:
        if not peer.gone:
            self._make_anonymous(peer)
            del self._anonymous[peer]
            self._all.remove(peer)
            self._sockets.add(_NO_OWNER, -1)
            self._streams.add(_NO_OWNER, -peer.is_stream)
            peer.gone = True
            if peer.on_gone is not None:
                peer.on_gone()
            # A reference cycle would keep the connection until a collection, which is rare and stalls all streams.
            peer.handler, peer.on_gone = _NO_HANDLER, None

    def refusal(self) -> TooManyConnections:
        limit = self._shares.limit
        share = "the limit" if self._shares.table.sum() >= limit else "your share of the limit"
        return TooManyConnections(f"{share} of {limit} connections is reached (--max-connections); try again shortly")

    def check_progress(self, now: float) -> None:
        """Call it about once a second. It checks every connection's timeouts, so that none needs a timer."""
        self._make_room()
        for peer in list(self._all):
            if peer.transport.is_closing() and not peer.unsent:
                peer.socket.close()  # TLS would wait for a close_notify, which an idle client does not send.
            peer.handler.check_progress(now)

    def drop_slow_readers(self) -> None:
        for peer in list(self._all):
            if peer.unsent:
                peer.socket.abort()

    def _make_room(self) -> None:
        most = self._shares.limit + SPARE_CONNECTIONS
        while len(self._anonymous) > self._own_spare and self._sockets.table[:, -1].sum() > most:
            oldest = next(iter(self._anonymous))
            handler = oldest.handler
            self.remove(oldest)
            handler.evict()

    def _make_anonymous(self, peer: Peer) -> None:
        if peer.owner is not None:
            self._shares.add(peer.owner, -1)
            peer.owner = None
            self._anonymous[peer] = None


class Stall:
    """Measures for how long a connection has waited for the same thing."""

    __slots__ = ("_awaited", "_since")

    def __init__(self) -> None:
        self._awaited: object = None
        self._since = 0.0

    def seconds(self, now: float, awaited: object) -> float:
        """`awaited` is None while the connection waits for nothing."""
        if awaited is None or awaited != self._awaited:
            self._awaited, self._since = awaited, now
        return now - self._since

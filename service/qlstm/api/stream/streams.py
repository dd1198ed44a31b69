"""All of one worker's streams, and what they share."""

from typing import Any

from prometheus_client import Gauge

from qlstm.api.outbox import Gatherer
from qlstm.api.service import Service
from qlstm.api.stream import merged
from qlstm.api.stream.checkpointer import Checkpointer
from qlstm.api.stream.connection import Connection
from qlstm.api.stream.handshake import answer_upgrade
from qlstm.api.stream.progress import Progress, SimpleProgress
from qlstm.api.transport.peers import Peer
from qlstm.sessions.errors import SessionMoved


class Streams:
    def __init__(self, service: Service) -> None:
        self.service, sessions = service, service.sessions
        self.gatherer = Gatherer(sessions, merged.answer, prepare=merged.encode)
        self.checkpointer = Checkpointer(sessions, service.report, self._flush, service.worker)
        self._count = Gauge("qlstm_stream_connections", "Open stream connections", registry=sessions.registry)
        sessions.watch_streams(self._on_taken)

    def accept(
        self, peer: Peer, method: bytes, url: bytes, headers: list[tuple[bytes, bytes]], connections: set[Any]
    ) -> None:
        """Takes a socket over from HTTP. The server stops `connections`, and waits for them to leave the set."""
        accepted, response = answer_upgrade(self.service, method, url, headers)
        peer.transport.write(response)
        if not accepted:
            return peer.transport.close()

        def forget(connection: Connection) -> None:
            connections.discard(connection)
            self._count.dec()

        connection = Connection(self, peer, dict(headers), forget)
        connections.discard(peer.speaker)
        connections.add(connection)
        self._count.inc()
        self.service.peers.note_stream(peer)
        peer.speaker = connection.socket
        peer.transport.set_protocol(connection.socket)

    def _flush(self, ended: list[Progress]) -> None:
        simple = (stream for stream in ended if isinstance(stream, SimpleProgress))
        self.gatherer.flush([handle for stream in simple for handle in stream.handles.tolist()])

    def _on_taken(self, number: int) -> None:
        if (stream := self.checkpointer.streams.get(number)) is not None:
            stream.fail(SessionMoved.error())

"""A worker process. The engine process runs this module, with a pickled `Assignment` as its standard input."""

import asyncio
import os
import pickle
import socket
import sys

from qlstm.server import process

_BUSY_BYTES = 4 << 20


def main() -> None:
    process.follow_parent()
    import uvloop

    uvloop.run(_work())
    os._exit(0)  # A normal exit would wait for a thread that is still decoding.


async def _work() -> None:
    from prometheus_client import ProcessCollector

    from qlstm.api.engine_client import EngineClient
    from qlstm.api.service import Service
    from qlstm.api.transport.board import Board
    from qlstm.api.web_server import WebServer
    from qlstm.server.channel import Channel
    from qlstm.server.settings import Assignment
    from qlstm.server.workers.handover import Receiver

    assignment: Assignment = pickle.load(sys.stdin.buffer)
    settings, engine = assignment.settings, EngineClient()
    process.start_logging(settings.log_format, settings.log_level)
    ProcessCollector(registry=engine.registry)
    board = Board(assignment.owners, assignment.board, assignment.worker)
    tls = settings.tls.context if settings.tls else None
    server = WebServer(service := Service(engine, settings.limits, settings.access, tls, board))
    engine.on_reload = lambda access, certificate: service.reload(access, certificate and certificate.context)
    channel = Channel(*assignment.arenas, engine.receive, lambda: os._exit(1))
    engine.send, engine.on_stop = channel.send, server.enter
    channel_socket = socket.socket(fileno=assignment.channel)
    await asyncio.get_running_loop().create_unix_connection(lambda: channel, sock=channel_socket)
    await server.start([])
    handover = socket.socket(fileno=assignment.handover)
    server.listen_through(Receiver(handover, board.counts[board.worker], server.new_protocol))
    process.tune_memory(_BUSY_BYTES)
    await engine.settle()  # The engine has sent the models by the time that this returns.
    engine.send("ready")
    await server.wait_stopped()
    await engine.settle()


if __name__ == "__main__":
    main()

"""A worker process. The engine process runs this module, with a pickled `Assignment` as its standard input."""

import asyncio
import os
import pickle
import socket
import sys

from qlstm.server import process


def main() -> None:
    process.follow_parent()
    import uvloop

    uvloop.run(_work())
    os._exit(0)  # Without waiting for a thread that still decodes something


async def _work() -> None:
    from qlstm.api.engine_client import RemoteSessions
    from qlstm.api.service import Service
    from qlstm.api.transport.allowances import Allowances
    from qlstm.api.web_server import WebServer
    from qlstm.server.logs import start_logging
    from qlstm.server.workers.assignment import Assignment, open_board
    from qlstm.server.workers.handover import Adopter

    assignment: Assignment = pickle.load(sys.stdin.buffer)
    settings, worker = assignment.settings, assignment.worker
    limits, owners = settings.limits, settings.access.owners
    start_logging(settings.log_format)
    board = open_board(assignment.board, owners)
    sessions = RemoteSessions(
        limits,
        owners,
        assignment.shares_store,
        assignment.arenas,
        stop=lambda delay: server.begin_stop(delay),
        lost=lambda: os._exit(1),
    )
    tls = settings.tls.context if settings.tls else None
    server = WebServer(Service(sessions, settings.access, tls, Allowances(limits, owners, board, worker)))
    channel = socket.socket(fileno=assignment.channel)
    await asyncio.get_running_loop().create_unix_connection(lambda: sessions.channel, sock=channel)
    await server.start([])
    server.listen_through(Adopter(socket.socket(fileno=assignment.handover), board[worker], server.new_protocol))
    process.tune_memory()
    await sessions.announce()
    await server.wait_stopped()
    await sessions.settle()


if __name__ == "__main__":
    main()

"""The start of a connection to /v1/stream, whose first frame chooses its use."""

from websockets.frames import CloseCode

from qlstm.api.service import Service
from qlstm.api.stream import frames
from qlstm.api.stream.packed import Packed
from qlstm.api.stream.simple import Simple
from qlstm.api.stream.stream import refuse
from qlstm.api.transport.peers import RequestTimeout
from qlstm.api.transport.websocket import Payload, WebSocket
from qlstm.errors import InvalidInput, QlstmError

FIRST_FRAMES = frames.Decoder[frames.First](frames.Attach, frames.Hello)


class Greeter:
    """Listens to a WebSocket until a `Stream` takes it over."""

    def __init__(self, service: Service, socket: WebSocket, headers: dict[bytes, bytes]) -> None:
        self._service, self._socket, self._headers = service, socket, headers
        socket.listener = self

    def on_message(self, message: Payload | str, size: int) -> None:
        service = self._service
        try:
            frame = FIRST_FRAMES.decode(message)
            owner = service.admit_socket(self._socket.peer, self._headers, frame.key)
            if frame.ack:
                raise InvalidInput("the first frame's ack is not 0; expected 0, or none", code="invalid_field")
        except Exception as error:
            return refuse(service, self._socket, error)
        (Simple if isinstance(frame, frames.Attach) else Packed)(service, self._socket, owner, frame)

    def fail(self, error: QlstmError) -> None:
        refuse(self._service, self._socket, error)

    def on_stall(self) -> None:
        self._service.report(RequestTimeout("a stream stalled"), self._socket.peer)

    def on_stop(self) -> None:
        self._socket.close(CloseCode.SERVICE_RESTART)
        self._socket.peer.transport.close()

    def on_writable(self) -> None:
        pass

    def on_end(self) -> None:
        pass

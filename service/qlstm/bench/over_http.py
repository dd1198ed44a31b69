"""A request for each step."""

import msgpack

from qlstm import wire
from qlstm.bench.load import PREPARED, Share, choose_samples
from qlstm.bench.requests import LOST, Pool, Stepper
from qlstm.bench.tally import Tally, Window
from qlstm.client import calls
from qlstm.errors import QlstmError

_HEADERS = {"content-type": wire.MSGPACK}


class HttpLoad:
    def __init__(self, share: Share, tally: Tally) -> None:
        self._share, self._tally = share, tally
        self._pool = Pool(share.settings, share.load.connections)
        inputs = share.inputs()
        choose_samples(tally, inputs, range(len(inputs)))
        self._paths = [calls.session_path(session) for session in share.ids]
        self._heads = [self._pool.head("POST", f"{path}/step", _HEADERS) for path in self._paths]
        # The step number comes last, and replaces this one-byte 0.
        self._bodies = [[wire.encode_body({"input": x, "step": 0}, wire.MSGPACK)[:-1] for x in row] for row in inputs]
        self._number = msgpack.Packer().pack

    async def open(self) -> None:
        body = wire.encode_body(self._share.model_fields, wire.MSGPACK)
        requests = ((self._pool.head("PUT", path, _HEADERS), body) for path in self._paths)
        for status, reply in await self._pool.all_of(requests):
            if status != 200:
                raise self._error(status, reply)

    async def run(self, window: Window, patience: float) -> None:
        await Stepper(self._pool, self, self._tally, self._share.pace(window, len(self._paths))).run(patience)

    def close(self) -> None:
        self._pool.close()

    def request(self, session: int, step: int) -> tuple[bytes, bytes]:
        return self._heads[session], self._bodies[session][step % PREPARED] + self._number(step)

    def fault(self, session: int, step: int, status: int, body: bytes) -> str | None:
        if status != 200:
            return str(self._error(status, body))
        reply = msgpack.unpackb(body)
        if reply["step"] != step + 1:
            return f"a reply is at step {reply['step']}; expected {step + 1}"
        if (sample := self._tally.samples.get(session)) and sample.wanted:
            sample.outputs.append(calls.output_of(reply))
        return None

    def _error(self, status: int, body: bytes) -> QlstmError:
        if status == LOST:
            return self._share.settings.unreachable(ConnectionError(body.decode()))
        return calls.refusal(status, wire.MSGPACK, body)

"""Streams on a server whose device holds fewer sessions than it has."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import qlstm
from client_models import CODES, EXPECTED, MODEL
from qlstm.model import write_bundle
from serving import serve


def test_a_session_that_was_detached_has_lost_no_steps_when_it_is_parked(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")

    def call(number):
        with qlstm.Client(server.url) as client:
            for step in range(0, CODES.shape[1], 2):
                stream = client.stream("small", f"caller-{number}")
                stream.step(CODES[0, step])
                stream.detach()
                # A step without a number is refused if the session may have lost steps.
                reply = server.call("POST", f"/v1/sessions/caller-{number}/step", input=CODES[0, step + 1])
                np.testing.assert_array_equal(reply["output"], EXPECTED[0, step + 1])

    with serve(tmp_path, "--max-resident", 8) as server, ThreadPoolExecutor(16) as callers:
        list(callers.map(call, range(32)))

"""Runs the int8 steps on standard input through KServe's client, in each way that it has. Needs no qlstm."""

import asyncio
import itertools
import json
import sys

import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput


async def main(url, model, codes):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    assert await client.is_model_ready(url, model) and not await client.is_model_ready(url, "absent")

    async def infer(values, binary_in, binary_out, **parameters):
        tensor = InferInput("input", list(values.shape), "INT8", parameters={"content_type": "np"})
        tensor.set_data_from_numpy(values, binary_data=binary_in)
        outputs = [RequestedOutput("output", {"binary_data": True})] if binary_out else None
        request = InferRequest(model, [tensor], parameters=parameters, request_outputs=outputs)
        return (await client.infer(url, request, model_name=model)).outputs[0].as_numpy().tolist()

    results = []
    for forms in itertools.product([False, True], repeat=2):
        results.append(await infer(codes, *forms))
        first = await infer(codes[:1], *forms, sequence_id=5, sequence_start=True)
        results.append(first + await infer(codes[1:], *forms, sequence_id=5, sequence_end=True, step=1))
    await client.close()
    print(json.dumps(results))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:], np.array(json.load(sys.stdin), np.int8)))

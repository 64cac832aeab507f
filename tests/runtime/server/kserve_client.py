"""KServe's own client, in a process of its own: its protobuf messages have the names of tritonclient's."""

import asyncio
import json
import subprocess
import sys

import numpy as np


def ask(url, model, name, datatype, data):
    """The probes' answers, and the `scores` for one input, sent once as binary data and once as JSON."""
    given = json.dumps([url, model, name, datatype, data])
    done = subprocess.run([sys.executable, "-P", __file__], input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


async def _ask(url, model, name, datatype, data):
    import kserve
    from kserve.protocol.infer_type import RequestedOutput

    array, answers = np.array(data, {"BYTES": object, "FP32": np.float32}[datatype]), []
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
        probes = [await client.is_server_live(url), await client.is_server_ready(url)]
        probes += [await client.is_model_ready(url, asked) for asked in (model, "other")]
        for binary in (True, False):
            tensor = kserve.InferInput(name, list(array.shape), datatype, parameters={"content_type": "np"})
            tensor.set_data_from_numpy(array, binary)
            outputs = [RequestedOutput("scores", {"binary_data": binary})]
            request = kserve.InferRequest(model, [tensor], "7", parameters={"a": 1}, request_outputs=outputs)
            answer = await client.infer(url, request, model)
            answers.append([answer.id, answer.model_name, answer.outputs[0].as_numpy().tolist()])
    return probes, answers


if __name__ == "__main__":
    print(json.dumps(asyncio.run(_ask(*json.load(sys.stdin)))))

"""The model that Triton's Python backend loads. It hands requests to the same workers as `mdha serve`.

Only Triton can import this file, as `triton_python_backend_utils` is a part of the server.
"""

import asyncio
import ctypes
import json
import math
import threading
from collections.abc import Coroutine
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from mdha.errors import BackendError, InputError, MdhaError

from ..engine.request import Update
from ..engine.settings import SamplingParams
from ..inputs.arrays import raw_elements
from ..server.batching import BatchWorker
from ..server.logs import where
from ..server.registry import Registry
from ..server.settings import ApiError, settings_from
from ..server.workers import DecodeWorker
from ..state.prefix_cache import SCOPE_OPTIONS, cache_scope
from .repository import BUNDLE, PARAMETERS
from .signature import generation_inputs

_POLL_SECONDS = 0.05  # Triton does not announce a cancellation, and each question crosses to its process.
_TRITON_PARAMETERS = {"sequence_id", "sequence_start", "sequence_end", "priority", "timeout"}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        given = json.loads(args["model_config"]).get("parameters", {})
        options = {key: given[key]["string_value"] for key in PARAMETERS if key in given}
        path = Path(args["model_repository"], args["model_version"], BUNDLE).absolute()
        try:
            _require_whole_tensors()
            self._settings = settings_from(options | {"bundles": [f"{args['model_name']}={path}"]})
            self._registry = Registry(self._settings)
            self._registry.load()
        except MdhaError as error:
            raise triton.TritonModelException(str(error)) from None
        (self._worker,) = self._registry.workers.values()
        triton.Logger.log_info(f"loaded {json.dumps(self._worker.facts)}: {self._worker.engine.backend.reason}")
        self._inputs, self._open = generation_inputs(), set[asyncio.Task[None]]()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mdha-triton", daemon=True)
        self._thread.start()

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """A generator returns at once and answers later, so that requests join the running batch."""
        if isinstance(self._worker, BatchWorker):
            return list(self._wait(self._run_all(self._worker, requests)))
        for request in requests:
            self._loop.call_soon_threadsafe(self._start, request, request.get_response_sender())
        return None

    def is_ready(self) -> bool:
        return self._worker.alive

    def finalize(self) -> None:
        self._wait(self._drain())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._registry.close()

    def _wait(self, work: Coroutine[Any, Any, Any]) -> Any:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _drain(self) -> None:
        await asyncio.gather(*self._open, return_exceptions=True)

    def _time_limit(self, request: Any) -> float:
        """In seconds. A request's own `timeout` is in microseconds. From `/generate` it comes as a parameter."""
        own = request.timeout() or json.loads(request.parameters() or "{}").get("timeout")
        return min(own / 1e6 if isinstance(own, int) and own > 0 else math.inf, self._settings.request_timeout)

    def _timed_out(self, request: Any) -> Any:
        limit = self._time_limit(request)
        option = "its timeout" if limit < self._settings.request_timeout else "request_timeout"
        return _error(f"the request took over {limit:g} s; raise {option}", triton.TritonError.UNAVAILABLE)

    # Stateless models

    async def _run_all(self, worker: BatchWorker, requests: list[Any]) -> list[Any]:
        return await asyncio.gather(*(self._run(worker, request) for request in requests))

    async def _run(self, worker: BatchWorker, request: Any) -> Any:
        manifest = worker.engine.manifest
        scalars = {spec.name for spec in manifest.graphs["model"].inputs if not spec.shape}
        try:
            given = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            arrays = {name: array.reshape(()) if name in scalars else array for name, array in given.items()}
            raw = {name: raw_elements(name, given[name].flat) for name in manifest.raw_inputs if name in given}
            inputs = await asyncio.to_thread(worker.engine.inputs, arrays | raw)
            (results,) = await asyncio.wait_for(worker.run([inputs]), self._time_limit(request))
            return _response(request, results)
        except TimeoutError:
            return self._timed_out(request)
        except Exception as error:
            return _failure(error)

    # Generation

    def _start(self, request: Any, sender: Any) -> None:
        self._open.add(task := self._loop.create_task(self._answer(request, sender)))
        task.add_done_callback(self._open.discard)

    async def _answer(self, request: Any, sender: Any) -> None:
        """Sends exactly one final response, however the request ends."""
        task = asyncio.create_task(self._generate(request, sender))
        deadline, last = self._loop.time() + self._time_limit(request), None
        while last is None:
            await asyncio.wait([task], timeout=min(_POLL_SECONDS, deadline - self._loop.time()))
            if task.done():
                last = _failure(error) if (error := task.exception()) else task.result()
            elif sender.is_cancelled():
                triton.Logger.log_info(f"{self._worker.name}: a request was cancelled")
                last = _error("the request was cancelled", triton.TritonError.CANCELLED)
            elif self._loop.time() > deadline:
                last = self._timed_out(request)
        task.cancel()
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    async def _generate(self, request: Any, sender: Any) -> Any:
        """Sends all responses but the last, which it returns."""
        worker, options = self._worker, self._options(request)
        assert isinstance(worker, DecodeWorker)
        prompts = [options.pop(name) for name in ("text_input", "input_ids") if name in options]
        if len(prompts) != 1:
            raise InputError("give the prompt as one of text_input and input_ids")
        if not isinstance(stream := options.pop("stream", False), bool):
            raise InputError(f"stream must be true or false, not {stream!r:.40}")
        scope = cache_scope({name: options.pop(name, None) for name in SCOPE_OPTIONS})
        settings = await asyncio.to_thread(SamplingParams.over, worker.engine.defaults, options)
        ids = await asyncio.to_thread(worker.engine.prompt_ids, prompts[0])
        generation = await worker.requests(partial(worker.engine.requests, [ids], settings), settings, scope)
        unsent: list[Update] = []
        with ExitStack() as cleanup:
            async for _, update in worker.submit(generation, cleanup):
                unsent.append(update)
                if stream and not update.last:
                    sender.send(_response(request, _generated(unsent)))
                    unsent.clear()
                    await asyncio.sleep(0)  # A backlog of updates must not keep the other requests waiting.
        return _response(request, _generated(unsent))

    def _options(self, request: Any) -> dict[str, Any]:
        """From tensors or request parameters. Triton makes a parameter of a JSON key that names no input."""
        parameters = {
            name: value for name, value in json.loads(request.parameters()).items() if name not in _TRITON_PARAMETERS
        }
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if unknown := (parameters.keys() | tensors.keys()) - self._inputs.keys():
            raise InputError(f"there is no option {min(unknown)!r:.80}; choose from {', '.join(self._inputs)}")
        options = {name: self._inputs[name].parsed(value) for name, value in parameters.items()}
        return options | {name: self._inputs[name].value(array) for name, array in tensors.items()}


def _generated(updates: list[Update]) -> dict[str, np.ndarray]:
    tokens = [update for update in updates if update.token is not None]
    outputs = {
        "text_output": _strings("".join(update.text for update in updates)),
        "output_ids": np.array([update.token for update in tokens], np.int32),
        "finish_reason": _strings(updates[-1].finish_reason or ""),
    }
    if tokens and tokens[0].logprob is not None:
        outputs["output_logprobs"] = np.array([update.logprob for update in tokens], np.float32)
        outputs["top_logprobs"] = _strings(*(json.dumps(update.alternatives) for update in tokens))
    return outputs


def _strings(*texts: str) -> np.ndarray:
    return np.array([text.encode() for text in texts], object)


def _response(request: Any, arrays: dict[str, np.ndarray]) -> Any:
    wanted = request.requested_output_names()
    return triton.InferenceResponse(
        [triton.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items() if name in wanted]
    )


def _failure(error: BaseException) -> Any:
    known, codes = ApiError.of(error), triton.TritonError
    if known.status >= 500:
        triton.Logger.log_error(f"a request failed: {' '.join(where(error))}")
    return _error(str(known), {400: codes.INVALID_ARG, 429: codes.UNAVAILABLE}.get(known.status, codes.INTERNAL))


def _error(message: str, code: Any) -> Any:
    return triton.InferenceResponse(error=triton.TritonError(message, code))


def _require_whole_tensors() -> None:
    """A Python backend that was built for numpy 1, as Triton 2.51's is, garbles what it hands to numpy 2."""
    sent = np.arange(4, dtype=np.int32)
    capsule = sent.__dlpack__()
    # Triton gives a used capsule a name that numpy's destructor crashes on, so this one is never freed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule))
    if not np.array_equal(triton.Tensor.from_dlpack("probe", capsule).as_numpy(), sent):
        raise BackendError(f"this Triton garbles tensors under numpy {np.__version__}; pip install 'numpy<2' beside it")

"""A strict stand-in for TensorRT's runtime. It computes by replaying the really parsed network.

It takes only the bytes of a really built plan, and holds callers to the contract in NvInferRuntime.h.
"""

import hashlib
import json
import math
import os
import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorrt_rtx as real

from mdha.export.tensorrt.builder_process import make_config
from mdha.export.tensorrt.network import parse_graph
from mdha.runtime.backends.tensorrt.records import read_records
from mdha.runtime.bundle.files import open_bundle
from tests.support.replay import Replay, dtype_of

LOGGER = real.Logger(real.Logger.ERROR)
_SCRATCH_BYTES = 4096


def replay_of(bundle, graph="model", form="fused"):
    return Replay(real, parse_graph(real, LOGGER, bundle, graph, plugin=False, form=form))


def configured(parsed, bundle, graph, record):
    """The real builder's config, and the profiles that were added to it: each input's least, usual and most."""
    added, add = [], real.IBuilderConfig.add_optimization_profile
    with (
        mock.patch.dict(os.environ, POLYGRAPHY_USE_TENSORRT_RTX="1"),
        mock.patch("polygraphy.config.USE_TENSORRT_RTX", True),
        mock.patch.object(
            real.IBuilderConfig, "add_optimization_profile", lambda c, x: (added.append(x), add(c, x))[1]
        ),
    ):
        config = make_config(real, parsed, bundle, graph, record, None)
    names = [parsed.network.get_input(index).name for index in range(parsed.network.num_inputs)]
    return config, [{name: [tuple(shape) for shape in profile.get_shape(name)] for name in names} for profile in added]


class FakeTensorRT:
    """`fault(call, results)` may spoil an engine's results. `calls` has each run's profile, shapes and form."""

    Logger = real.Logger
    ExecutionContextAllocationStrategy = real.ExecutionContextAllocationStrategy
    DynamicShapesKernelSpecializationStrategy = real.DynamicShapesKernelSpecializationStrategy
    __version__ = real.__version__

    def __init__(self, cuda):
        self.cuda, self.plans, self.alive = cuda, {}, weakref.WeakSet()
        self.deserialised, self.calls, self.fault, self.capturable = 0, [], None, True
        self.compiled = 0

    def add(self, path):
        bundle = open_bundle(path)
        for record in read_records(bundle):
            self.know(bundle, record)

    def know(self, bundle, record):
        self.plans |= {sha: (bundle, graph, record) for graph, sha in record.sha256.items()}

    def Runtime(self, logger):
        return Runtime(self)


class Runtime:
    engine_host_code_allowed = False

    def __init__(self, library):
        self._library = library
        library.alive.add(self)

    def deserialize_cuda_engine(self, serialized_engine):
        self._library.deserialised += 1
        found = self._library.plans.get(hashlib.sha256(serialized_engine).hexdigest())
        return found and ICudaEngine(self, *found)


class IRuntimeCache:
    """Its kernels are the shapes that have run."""

    def __init__(self):
        self._kernels = set()

    def serialize(self):
        return memoryview(json.dumps(sorted(self._kernels)).encode())

    def deserialize(self, blob):
        try:
            self._kernels |= set(json.loads(blob))
        except ValueError:
            return False
        return True


class IRuntimeConfig:
    dynamic_shapes_kernel_specialization_strategy = None
    _strategy = real.ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy):
        self._strategy = strategy

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self._cache = cache
        return True


class ICudaEngine:
    device_memory_size_v2 = _SCRATCH_BYTES

    def __init__(self, runtime, bundle, graph, record):
        self._runtime, self._library = weakref.ref(runtime), runtime._library
        self._form = record.form
        parsed = parse_graph(real, LOGGER, bundle, graph, False, self._form)
        self._replay, self._profiles = Replay(real, parsed), configured(parsed, bundle, graph, record)[1]
        self._library.alive.add(self)

    @property
    def num_optimization_profiles(self):
        return len(self._profiles)

    @property
    def num_io_tensors(self):
        return len(self._replay.inputs | self._replay.outputs)

    def get_tensor_name(self, index):
        return [*self._replay.inputs, *self._replay.outputs][index]

    def get_tensor_dtype(self, name):
        return (self._replay.inputs | self._replay.outputs)[name].dtype

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, runtime_config):
        assert runtime_config._strategy == real.ExecutionContextAllocationStrategy.USER_MANAGED
        return IExecutionContext(self, runtime_config._cache)


class IExecutionContext:
    def __init__(self, engine, cache):
        self._kernels = cache._kernels
        self._engine, self._library, self._replay = weakref.ref(engine), engine._library, engine._replay
        self._profile, self._shapes, self._addresses, self._scratch = engine._profiles[0], {}, {}, None
        self._index = 0
        self._changes, self._ran_at, self._busy, self._output_shapes = 0, None, threading.Lock(), {}
        self._library.alive.add(self)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert stream_handle and not self._library.cuda.capturing(stream_handle)
        self._index, self._profile, self._shapes = profile_index, self._engine()._profiles[profile_index], {}
        self._changes += 1

    def set_device_memory(self, memory, size):
        assert memory % 256 == 0 and size >= _SCRATCH_BYTES
        self._scratch = memory

    def set_input_shape(self, name, shape):
        least, _, most = self._profile[name]
        if len(shape) != len(least) or not all(a <= n <= b for a, n, b in zip(least, shape, most, strict=True)):
            return False
        self._shapes[name] = tuple(shape)
        self._changes += 1
        return True

    def infer_shapes(self):
        sizes = {}
        for name, shape in self._shapes.items():
            for axis, size in enumerate(shape):
                label = self._replay.inputs[name].get_dimension_name(axis)
                if label and sizes.setdefault(label, size) != size:
                    raise RuntimeError("infer_shapes error code: -1")
        return [name for name in self._replay.inputs if name not in self._shapes]

    def get_tensor_shape(self, name):
        assert not self.infer_shapes()
        shape = tuple(self._replay.outputs[name].shape)
        if "select" in self._shapes:
            return (*self._shapes["select"], *shape[2:])
        key = tuple(self._shapes.values())
        if key not in self._output_shapes:
            zeros = {x: np.zeros(self._shapes[x], self._dtype(x)) for x in self._replay.inputs}
            self._output_shapes[key] = {x: array.shape for x, array in self._replay(zeros).items()}
        return self._output_shapes[key][name]

    def set_tensor_address(self, name, memory):
        assert name in self._replay.inputs | self._replay.outputs
        assert memory and memory % 256 == 0, f"{name} is null or not 256-byte aligned"
        self._addresses[name] = memory
        self._changes += 1
        return True

    def is_stream_capturable(self, stream):
        return self._library.capturable

    def execute_async_v3(self, stream_handle):
        assert self._busy.acquire(blocking=False), "two threads are in one context"
        try:
            return self._execute(stream_handle)
        finally:
            self._busy.release()

    def _dtype(self, name):
        return dtype_of((self._replay.inputs | self._replay.outputs)[name].dtype)

    def _execute(self, stream):
        replay, library, cuda = self._replay, self._library, self._library.cuda
        assert stream, "the default stream"
        if self.infer_shapes() or (replay.inputs | replay.outputs).keys() - self._addresses.keys():
            return False
        for output in replay.outputs:
            shared = [name for name in replay.inputs if self._addresses[name] == self._addresses[output]]
            assert shared == [replay.aliases[output]] if output in replay.aliases else not shared, output
        if cuda.capturing(stream):
            assert self._ran_at == self._changes, "captured without an ordinary run at these shapes"
        self._ran_at = self._changes
        call = SimpleNamespace(profile=self._index, shapes=dict(self._shapes), captured=cuda.capturing(stream))
        call.form, library.compiled = self._engine()._form, library.compiled + (str(call.shapes) not in self._kernels)
        self._kernels.add(str(call.shapes))
        frozen = SimpleNamespace(changes=self._changes, context=weakref.ref(self))
        shapes, addresses, types = (
            dict(self._shapes),
            dict(self._addresses),
            {x: self._dtype(x) for x in self._addresses},
        )

        def work():
            context = frozen.context()
            assert context and context._changes == frozen.changes, "the context changed or died under its work"
            assert context._engine() and context._engine()._runtime(), "the engine or runtime died first"
            cuda.device_bytes(context._scratch, _SCRATCH_BYTES)

            def array(name, shape):
                data = cuda.device_bytes(addresses[name], math.prod(shape) * types[name].itemsize)
                return data.view(types[name]).reshape(shape)

            library.calls.append(call)
            results = replay({name: array(name, shape).copy() for name, shape in shapes.items()})
            if library.fault:
                library.fault(call, results)
            for name, result in results.items():
                array(name, result.shape)[...] = result

        cuda.enqueue(stream, work)
        return True

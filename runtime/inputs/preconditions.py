"""Refusing the inputs on which the source module raises. docs/bundle.md describes the graphs that find them."""

from collections.abc import Mapping

import numpy as np

from mdha.errors import InputError

from ..bundle.files import Bundle
from ..bundle.manifest import REFUSED, GraphSpec


def accepted(spec: GraphSpec, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A graph's results without its `REFUSED`, or an `InputError` if that has a check that failed."""
    for cause, failed in zip(spec.checks, outputs.get(REFUSED, ()), strict=True):
        if failed:
            raise InputError(f"the model refuses this input: {cause}")
    return {name: x for name, x in outputs.items() if name != REFUSED}


class Preconditions:
    """The checks that need only a request's inputs. They run on the host, before any back end sees it."""

    def __init__(self, bundle: Bundle) -> None:
        self._spec = bundle.manifest.preconditions
        if self._spec is not None:
            import onnxruntime as ort

            options = ort.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            self._session = ort.InferenceSession(bundle.read(self._spec.file), options, ["CPUExecutionProvider"])

    def __bool__(self) -> bool:
        return self._spec is not None

    def check(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Any thread may call it."""
        if self._spec is not None:
            (failed,) = self._session.run([REFUSED], {x.name: arrays[x.name] for x in self._spec.inputs})
            accepted(self._spec, {REFUSED: failed})

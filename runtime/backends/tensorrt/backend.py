"""The TensorRT back end: finding the engine that fits this machine, and loading it."""

import hashlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from mdha.errors import BackendError, BundleError, ParityError, UnavailableError, brief

from ...bundle.files import Bundle, digest
from ..base import Arrays, Backend, Bindings
from ..footprint import footprint, require_room
from ..gpu import Gpu, describe_gpu
from .kernel_cache import KernelCache
from .records import SHARED, EngineRecord, gpu_mismatch, import_tensorrt, read_records, shared_profile, version_mismatch
from .runner import Runner

_log = logging.getLogger("mdha")


class TensorRTBackend(Backend):
    name = "tensorrt"

    def __init__(
        self,
        bundle: Bundle,
        device: int,
        kernels: Path,
        failures: Sequence[Mapping[str, Any]] = (),
        state_bytes: int = 0,
        candidate: tuple[EngineRecord, Path] | None = None,
    ) -> None:
        """`kernels` is a folder to keep compiled ones in. An engine that has one of the verdicts `failures` is unfit.

        There must be room for `state_bytes`, and for one sequence at least. A `candidate` is an engine in another
        folder, which a build has yet to put in the bundle.
        """
        records, folder = (
            ([candidate[0]], candidate[1]) if candidate else (read_records(bundle), bundle.path / "engines")
        )
        record, trt, gpu = _fitting_engine(bundle, records, device, failures)
        self.manifest = bundle.manifest
        self._graphs = _uses_graphs()
        self.identity = gpu | {
            "engine": record.name,
            "tensorrt": trt.__version__,
            "plans": str(record.sha256),
        }
        self.identity["cuda_graphs"] = str(self._graphs)
        uncaptured = partial(_say_uncaptured, self.identity) if self._graphs else None
        self._runners: dict[str, Runner] = {}
        self.memory = self._gpu = Gpu(device)
        try:
            require_room(self._gpu, footprint(bundle, state_bytes, record.weight_bytes, record.scratch_bytes))
            with self._calling():
                self._runtime = trt.Runtime(_logger(trt))
                if record.options.version_compatible:
                    self._runtime.engine_host_code_allowed = True
                for graph in bundle.manifest.graphs:
                    engine = self._runtime.deserialize_cuda_engine(_read_plan(folder, record, graph))
                    if engine is None:
                        raise BackendError(f"TensorRT refused the engine {record.name}; run `mdha build` again")
                    cached = KernelCache(kernels / f"{digest([record.sha256[graph], gpu['gpu']])[:32]}.cache")
                    self._runners[graph] = Runner(trt, engine, self._gpu, self.manifest, graph, cached, uncaptured)
            step = self._runners["model"]
            self.shortlists, self.shared = (
                step.shortlists,
                shared_profile(self.manifest) if step.profiles > SHARED else None,
            )
            if self.manifest.generates and not self.shortlists:
                _log.warning(
                    "the engine %s is an earlier mdha's; `mdha build` makes one with leaner steps", record.name
                )
        except BaseException:
            self.close()
            raise

    def run(self, graph: str, arrays: Arrays, state: Bindings | None = None) -> dict[str, np.ndarray]:
        with self._calling():
            return self._runners[graph].run(arrays, state)

    def run_shortlisted(
        self, arrays: Arrays, state: Bindings, whole: Sequence[tuple[int, int]]
    ) -> dict[str, np.ndarray]:
        with self._calling():
            return self._runners["model"].run(arrays, state, whole)

    def whole_logits(self, row: int, count: int) -> np.ndarray:
        return self._runners["model"].staging.whole_logits(row, count)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        with self._gpu.current():
            try:
                yield
            except BackendError:
                raise
            except RuntimeError as error:
                raise BackendError(f"TensorRT failed: {brief(error)}") from None

    def bucket(self, size: int, least: int) -> int:
        """Powers of two, as a CUDA graph serves one shape."""
        return max(least, 1 << (size - 1).bit_length()) if self._graphs else size

    def keep_kernels(self) -> None:
        with self._calling():
            for runner in self._runners.values():
                runner.kernels.save()

    def forget(self) -> None:
        with self._gpu.current():
            for runner in self._runners.values():
                runner.drop_graphs()

    def close(self) -> None:
        """Contexts go before their engine, and engines before their runtime."""
        with self._gpu.current():
            while self._runners:
                self._runners.popitem()[1].close()
            self._runtime = None
            self._gpu.close()


def _uses_graphs() -> bool:
    return os.environ.get("MDHA_CUDA_GRAPHS", "1") != "0"


def _say_uncaptured(identity: dict[str, str], cause: str) -> None:
    """A self-check that ran so must not vouch for a later process that does capture."""
    identity["cuda_graphs"] = "failed"
    _log.warning("cannot capture a CUDA graph (%s), so new shapes run uncaptured, which is slower", cause)


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps using the first logger that it is given, so that one must live on."""
    return trt.Logger(trt.Logger.WARNING)


def verdict_on(record: EngineRecord, checks: Sequence[Mapping[str, Any]], gpu: Mapping[str, str]) -> str | None:
    """Of the self-check that ran this engine on this GPU and driver, with CUDA graphs on or off as they are now."""
    same = {"plans": str(record.sha256), **gpu}
    alike = (found for found in checks if (found.get("cuda_graphs") != "False") == _uses_graphs())
    return next((str(found.get("verdict")) for found in alike if same.items() <= found.items()), None)


def _fitting_engine(
    bundle: Bundle, records: list[EngineRecord], device: int, failures: Sequence[Mapping[str, Any]]
) -> tuple[EngineRecord, Any, dict[str, str]]:
    problems, failed = [], list[str]()
    for record in records:
        try:
            trt = import_tensorrt(record.flavour)
            problem = version_mismatch(record, bundle, trt.__version__)
            if problem is None:
                gpu = describe_gpu(device)
                problem = gpu_mismatch(record, bundle.manifest, gpu["gpu"], gpu["arch"])
                if problem is None and (verdict := verdict_on(record, failures, gpu | {"tensorrt": trt.__version__})):
                    failed.append(f"the engine {record.name} has failed its self-check here: {verdict}")
                    continue
                if problem is None:
                    return record, trt, gpu
            problems.append(f"the engine {record.name} {problem}; run `mdha build` here")
        except UnavailableError as error:
            problems.append(str(error))
    if failed:
        raise ParityError(f"{failed[0]}; it will not serve, so run `mdha build` here for a more careful one")
    raise UnavailableError("; ".join(dict.fromkeys(problems)) or "the bundle has no engine; run `mdha build`")


def _read_plan(folder: Path, record: EngineRecord, graph: str) -> bytes:
    path = folder / os.path.basename(record.plans.get(graph, graph))
    plan = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(plan).hexdigest() != record.sha256.get(graph):
        raise BundleError(f"{path} is missing, truncated or altered; run `mdha build` again")
    return plan

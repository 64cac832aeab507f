"""What the pipeline needs from a model, whatever its architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mdha._progress import Progress
from mdha.errors import InputError
from mdha.runtime.bundle.image_settings import ImageSettings
from mdha.runtime.bundle.manifest import (
    HeadSettings,
    Kind,
    Limits,
    Manifest,
    Reference,
    StageSpec,
    StateSpec,
    TensorSpec,
    TextSettings,
)
from mdha.runtime.parity.cases import Case, Results, shares_done

from ..stateless.to_onnx import Traced

DEFAULT_MAX_LENGTH = 4096
Check = Callable[[Mapping[str, np.ndarray]], None]


class Task(ABC):
    kind: Kind
    config: dict[str, Any]
    limits: Limits
    notes: list[str]
    reference: Reference
    text: TextSettings | None = None
    head: HeadSettings | None = None
    image: ImageSettings | None = None
    independent_rows = True
    routes: Sequence[TensorSpec] = ()

    @abstractmethod
    def trace(self) -> dict[str, Traced]: ...

    @abstractmethod
    def cases(self) -> list[Case]:
        """The gate's cases, without results."""

    @abstractmethod
    def cases_from(self, path: Path, manifest: Manifest) -> list[Case]:
        """Cases made of the user's data."""

    @abstractmethod
    def calibration(self) -> list[Case]:
        """The built-in data for measuring activations. None of it is in `cases`."""

    def calibration_from(self, path: Path, manifest: Manifest) -> list[Case]:
        """The same, from the user's data."""
        return self.cases_from(path, manifest)

    @abstractmethod
    def run(self, case: Case) -> Results:
        """The source model's own forward pass, with no cache."""

    def state(self) -> list[StateSpec]:
        """Known once it is traced."""
        return []

    def stages(self) -> list[StageSpec]:
        """Known once it is traced. `run` records each, and each state tensor."""
        return []

    def preconditions(self) -> Traced | None:
        """Known once it is traced: the graph that the host runs on each request's inputs, if one is needed."""
        return None

    def check_preconditions(self, check: Check, cases: list[Case]) -> None:  # noqa: B027
        """Holds that graph, which `check` runs, to the module."""

    def check_text(self) -> None:  # noqa: B027
        """Holds what `write_files` writes to the source, and to the model."""

    def write_files(self, folder: Path) -> None:  # noqa: B027
        """Adds the tokenizer and the like to a bundle."""

    def record(self, cases: list[Case], progress: Progress) -> list[Case]:
        for done, case in zip(shares_done(cases), cases, strict=True):
            progress("Running the source model", round(1000 * done), 1000)
            case.expected["source"] = self.run(case)
        return cases


def length_limit(asked: int | None, own: int) -> int:
    if asked is not None and asked > own:
        raise InputError(f"--max-length is {asked}, but the model takes at most {own} tokens")
    return asked or min(own, DEFAULT_MAX_LENGTH)

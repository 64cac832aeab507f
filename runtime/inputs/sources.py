"""What an encoder-decoder decodes from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Features:
    """A source that is no text: checked inputs of the encoder graph, which nobody changes."""

    arrays: dict[str, np.ndarray]


Source = list[int] | Features


def encoder_inputs(source: Sequence[int] | Features) -> dict[str, np.ndarray]:
    return source.arrays if isinstance(source, Features) else {"source": np.array([source], np.int64)}


def ids_of(source: Source | None) -> list[int] | None:
    return None if isinstance(source, Features) else source

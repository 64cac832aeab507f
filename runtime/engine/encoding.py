"""Running an encoder's texts in groups of like length, so that a long one does not make the short ones dear."""

from collections.abc import Callable, Iterator

import numpy as np

from ..backends.base import Backend

Arrays = dict[str, np.ndarray]
_FREE_PADDING, _PACKED_TOKENS = 64, 512  # More packed tokens at once would leave the processor's caches.


def run_in_groups(backend: Backend, inputs: Arrays, run: Callable[[Arrays], Arrays]) -> Arrays:
    """The graph gets each row's real tokens first. A result for each token is zero at padding."""
    manifest, real = backend.manifest, ~inputs["padding_mask"]
    assert manifest.text is not None
    places, lengths = np.argsort(~real, 1, kind="stable"), np.maximum(real.sum(1), 1)
    results: Arrays = {}
    for rows in _groups(backend, lengths, manifest.text.padded):
        at = rows[:, None], places[rows, : lengths[rows[0]]]
        group = {name: np.where(real[at], x[at], 0).astype(x.dtype) for name, x in inputs.items()}
        group["tokens"][~real[at]], group["padding_mask"] = manifest.text.pad_id, ~real[at]
        found = run(group)
        for spec in manifest.graphs["model"].outputs:
            leading, part = 1 + ("length" in spec.shape), found[spec.name]
            if spec.name not in results:
                results[spec.name] = np.zeros((*real.shape[:leading], *part.shape[leading:]), part.dtype)
            results[spec.name][at if leading == 2 else rows] = part
    return results


def _groups(backend: Backend, lengths: np.ndarray, padded: bool) -> Iterator[np.ndarray]:
    """The rows of each, longest first."""
    order, most = np.argsort(-lengths, kind="stable"), backend.manifest.limits.max_batch
    while len(order):
        sizes = lengths[order[:most]]
        tokens, with_padding = sizes.cumsum(), sizes[0] * np.arange(1, len(sizes) + 1)
        fits = with_padding <= (tokens * (4 if backend.packs_texts else 1.25) + _FREE_PADDING if padded else tokens)
        fits &= (tokens <= _PACKED_TOKENS) | (not backend.packs_texts)
        count = max(1, int(np.append(fits, False).argmin()))
        yield order[:count]
        order = order[count:]

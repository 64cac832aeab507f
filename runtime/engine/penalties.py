"""The options that change logits before a token is chosen, in transformers' order and arithmetic."""

from collections.abc import Sequence

import numpy as np

from .sampler import SamplingParams


def penalised(
    logits: np.ndarray, settings: SamplingParams, prompt: Sequence[int], generated: Sequence[int]
) -> np.ndarray:
    """A copy. The repetition penalty counts the prompt too; OpenAI's two count only what was generated."""
    logits = logits.astype(np.float32)
    if settings.logit_bias:
        ids, biases = settings.biases
        logits[ids] += biases
    if (penalty := np.float32(settings.repetition_penalty)) != 1:
        ids = np.array([*prompt, *generated])
        seen = logits[ids]
        logits[ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    if generated and (settings.presence_penalty or settings.frequency_penalty):
        ids, counts = np.unique(generated, return_counts=True)
        logits[ids] -= settings.presence_penalty + settings.frequency_penalty * counts
    return logits

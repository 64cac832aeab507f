"""How much text one request may bring."""

from collections.abc import Iterable, Sized
from typing import Any, TypeVar

from .settings import ApiError

MOST_INPUTS, MOST_TOKENS = 2048, 300_000  # OpenAI's limits for embeddings
MOST_CHARACTERS = 2_000_000
_Row = TypeVar("_Row", bound=Sized)


def too_much(limit: int, what: str) -> ApiError:
    return ApiError(400, f"a request takes at most {limit} {what}; send several", "too_many_inputs")


def prompts_of(given: Any, n: int = 1) -> list[Any]:
    """Text, ids, or a list of either. Each counts `n` times."""
    prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
    if len(prompts) * n > MOST_INPUTS:
        raise too_much(MOST_INPUTS, "inputs")
    if len(prompts) > 1 and sum(len(prompt) for prompt in prompts if isinstance(prompt, str)) > MOST_CHARACTERS:
        raise too_much(MOST_CHARACTERS, "characters")
    return prompts


def within_limit(prompts: Iterable[_Row], copies: int = 1) -> list[_Row]:
    """Stops tokenising as soon as there is too much. The bundle alone limits a single prompt."""
    taken, tokens = list[_Row](), 0
    for prompt in prompts:
        tokens += len(prompt) * copies
        if (taken or copies > 1) and tokens > MOST_TOKENS:
            raise too_much(MOST_TOKENS, "tokens")
        taken.append(prompt)
    return taken

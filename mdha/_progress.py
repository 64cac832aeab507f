"""How long jobs tell a caller where they are."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Called with a description, the steps done and the steps in all (0 where that is unknown)."""


def silent(description: str, done: int, total: int) -> None:
    """The default: report nothing."""

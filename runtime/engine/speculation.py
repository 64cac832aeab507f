"""Guessing a sequence's next tokens from where its last few came before."""

MAX_DRAFT = 10
_MATCH, _FIRST_LENGTH, _MAX_REST = 3, 3, 128


class Drafter:
    """Drafts grow while they are accepted. After each failure in a row it rests four times as long."""

    def __init__(self) -> None:
        self._follows: dict[tuple[int, ...], int] = {}
        self._indexed, self._length, self._failures, self._resume = _MATCH, _FIRST_LENGTH, 0, 0

    def draft(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._follows[tuple(tokens[end - _MATCH : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        start = self._follows.get(tuple(tokens[-_MATCH:]))
        if start is None or len(tokens) < self._resume:
            return []
        return tokens[start : start + max(0, min(most, self._length))]

    def learn(self, drafted: int, accepted: int, length: int) -> None:
        self._length = min(2 * self._length, MAX_DRAFT) if accepted == drafted else _FIRST_LENGTH
        self._failures = 0 if accepted else self._failures + 1
        self._resume = length + (min(4**self._failures, _MAX_REST) if self._failures else 0)

"""One derivation for every length: the model's limit, and its Python branches on the length."""

from bisect import bisect_left
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn

from mdha.errors import InputError

from ..capture.checks import Decision
from ..capture.guards import Condition
from ..capture.nodes import descendants, name_of
from ..capture.places import place_of
from ..capture.program import Program, program_of, traced
from ..capture.refusals import LENGTH, TooLong, refused, refused_by
from ..capture.signature import Signature
from ..capture.tracing import Trace
from .derive import Derivation, derive
from .ir import content
from .rules.layout import RULES as MOVES

_MOST_REGIONS, _USUAL_LENGTH, _SHORT = 6, 11, 8
_BRANCH = f"{LENGTH}: it computes something else on the other side of this test"
_WHILE = "loops while a test of the length holds, which has no rule; write `for t in range(length)`"


class _Region(NamedTuple):
    program: Program
    inside: np.ndarray
    """For each length, whether the program stands for it."""
    test: Condition | None
    """What sets it apart."""


@dataclass
class Lengths:
    derived: Derivation
    """It holds at every length up to its limit."""
    traces: list[Trace]
    edges: list[int]
    """The lengths on both sides of each test that the code makes."""
    shortest: int
    """The module raises on fewer tokens. Code that shifts by slicing often does, on fewer than its shift."""
    checks_shortest: bool
    """Whether it does so on purpose."""
    why: str = ""
    """The limit is below the one asked for, if a branch is the reason."""


def derive_for_all_lengths(signature: Signature, limit: int) -> Lengths:
    """Up to `limit`, or to where the model's own code or tables end. Each side of a branch must compute the same."""
    lengths, (shortest, on_purpose) = np.arange(limit + 1), _shortest(signature, limit)
    waiting, regions = lengths >= max(shortest, 2), list[_Region]()
    tries = [min(n, limit) for n in (max(signature.length, _USUAL_LENGTH), max(signature.length, 2))]
    branch: Condition | None = None
    while waiting.any():
        length = _within_first_run(waiting) if regions else tries.pop(0)
        try:
            program = program_of(signature, length)
        except InputError:
            if regions and length > signature.length:  # Its own check of the length, such as an assertion.
                limit = int(waiting.argmax()) - 1
                waiting[limit + 1 :] = False
            elif not tries or regions:
                raise
            continue
        inside = waiting.copy()
        for guard in (guard for guard in program.guards if "source_length" not in guard.axes):
            holds = program.holds(guard, lengths)
            if guard.counts and not holds[2:].all():
                raise refused_by(
                    f"{LENGTH} (as in a loop over chunks of tokens; a loop over single ones has a rule)", guard.place
                )
            if guard.place and guard.place.code.startswith("while ") and not holds[2:].all():
                raise refused_by(_WHILE, guard.place)
            branch = guard if not (holds | ~waiting).all() else branch
            inside &= holds
        if program.pinned and inside.sum() > 1:
            raise refused_by(f"{LENGTH}: its code fixes it at {length}", None)
        regions.append(_Region(program, inside, branch))
        waiting &= ~inside
        if len(regions) > _MOST_REGIONS and branch:
            raise refused_by(LENGTH, branch.place)
    why = ""
    for program, inside, _ in regions:
        if (found := _first_failure(program, inside[: limit + 1].nonzero()[0].tolist())) is not None:
            length, decision = found
            if length <= program.length:
                raise refused_by(_BRANCH, decision.place)
            limit, why = length - 1, "" if decision.is_check else f"past it, {decision.text} takes another branch"
    derived = _agreed([region._replace(test=region.test or branch) for region in regions], limit)
    traces = [region.program.trace for region in regions]
    if derived.program.picks:
        traces += _check_skipping(signature, derived)
    steps = {int(n) for region in regions for n in np.flatnonzero(np.diff(region.inside))}
    edges = sorted(n for step in steps for n in (step, step + 1) if step > 1 and n <= derived.terms.limit)
    return Lengths(derived, traces, edges, shortest, on_purpose, why)


def _shortest(signature: Signature, limit: int) -> tuple[int, bool]:
    for length in range(min(signature.length - 1, _SHORT, limit - 1), 0, -1):
        try:
            signature.run(signature.rows(length))
        except Exception as error:  # the user's code can raise anything
            place = place_of(error)
            return length + 1, place is not None and (place.only_checks or place.code.startswith("raise"))
    return 1, False


def _check_skipping(signature: Signature, derived: Derivation) -> list[Trace]:
    """Whether a mask picks any token depends on later ones, so the answer must change nothing."""
    length, limit = derived.program.length, derived.terms.limit
    with suppress(InputError, TooLong):
        done, skipped = (derive(traced(signature, length, x), limit) for x in ("every row in vain", "no row"))
        if done.digest() == skipped.digest():
            return [done.program.trace]
    cause = "picks tokens, and the model computes something else where it picks none, which depends on later tokens"
    raise refused(cause, derived.program.picks[0])


def _within_first_run(waiting: np.ndarray) -> int:
    """A length near the first that is not covered, but away from the smallest sizes, which torch takes as special."""
    first = int(waiting.argmax())
    run = int(np.append(~waiting[first:], True).argmax())
    return first + min(run - 1, max(0, _USUAL_LENGTH - first))


def _agreed(regions: list[_Region], limit: int) -> Derivation:
    general = [(program, inside) for program, inside, _ in regions if not program.pinned]
    while True:
        reaching = [(int(inside[: limit + 1].nonzero()[0].max(initial=0)), program) for program, inside in general]
        if limit < 2 or not reaching:
            test = regions[0][2]
            raise (
                refused_by(LENGTH, test.place)
                if test
                else InputError("the model, or --max-length, allows too few tokens to generate; a loop needs 3")
            )
        main = max(reaching, key=lambda entry: entry[0])[1]
        try:
            derived = derive(main, limit)
            break
        except TooLong as error:
            limit = min(error.limit, limit - 1)
    for program, inside, test in regions:
        longest = int(inside[: limit + 1].nonzero()[0].max(initial=0))
        if program is not main and longest and not _same(main, program, longest):
            assert test is not None
            raise refused_by(f"{_BRANCH}{_lower_limit(regions, limit)}", test.place)
    for guard in main.guards:
        if "source_length" in guard.axes and not main.holds(guard, np.arange(2, limit + 1)).all():
            raise refused_by("branches on the source's length, which has no rule", guard.place)
    return derived


def _lower_limit(regions: list[_Region], limit: int) -> str:
    """The remedy, if one side of the branch has all the short lengths."""
    first = min(regions, key=lambda region: int(region.inside.argmax())).inside[: limit + 1].nonzero()[0]
    whole = len(first) > _SHORT and first[-1] - first[0] == len(first) - 1
    return f"; pass --max-length {first[-1]} or less, or change that line" if whole else ""


def _same(main: Program, other: Program, length: int) -> bool:
    if not other.pinned:
        try:
            return derive(main, length).digest() == derive(other, length).digest()
        except TooLong:
            return False
    # A trace for one length has no time axis to follow. Each step of it must have the very same bits.
    shapes = [(1, length), *(tuple(map(int, node.meta["val"].shape)) for node in other.inputs[1:])]
    rows = [torch.arange(shape[1])[None] % 2 for shape in shapes]
    return _steps(main, rows) == _steps(other, rows)


@torch.no_grad()
def _steps(program: Program, rows: list[Tensor]) -> set[Hashable]:
    """The operands and results of all that is computed from the tokens. A sum would round a small effect away."""
    following = descendants(program.nodes, program.inputs).intersection(program.needed([program.logits]))
    steps = [node for node in following if name_of(node) not in MOVES]
    wanted = {program.logits, *steps, *(x for node in steps for x in node.all_input_nodes)}
    values = program.run(wanted, dict(zip(program.inputs, rows, strict=True))).values()
    numbers = {x for node in steps for x in node.args if isinstance(x, float)}
    return {*numbers, *(content(x.flatten()) for x in values if isinstance(x, Tensor))}


def _first_failure(program: Program, lengths: list[int]) -> tuple[int, Decision] | None:
    """The least of these lengths at which a decision on the positions alone goes another way."""
    from_ids, sized = (descendants(program.nodes, program.inputs, by_shape) for by_shape in (False, True))
    tests = {x.holds: x for x in program.decisions if x.holds in sized - from_ids}
    if not tests or not lengths:
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    needed = program.needed(tests)
    given = [node for node in needed if node.op == "placeholder"]
    for node in needed:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in tests])
    holds = fx.GraphModule(nn.Module(), graph)
    square = any(sum(isinstance(n, torch.SymInt) for n in getattr(x.meta["val"], "shape", ())) > 1 for x in needed)

    def failing(length: int) -> list[Decision]:
        ids = torch.zeros(1, length, dtype=torch.int64)
        try:
            results = holds(*(program.constants.get(node, ids) for node in given))
        except (RuntimeError, IndexError):  # A table has ended.
            return [Decision(program.logits, "", None)]
        return [decision for decision, result in zip(tests.values(), results, strict=True) if not result]

    # Masks cost the square of the length. So only some of the longer ones are tried, and those before one that fails.
    some = np.geomspace(1, len(lengths), 24).round().astype(int) - 1
    passed = 0
    for index in sorted({*range(min(len(lengths), 64)), *some.tolist()}) if square else range(len(lengths)):
        if failing(lengths[index]):
            length = lengths[bisect_left(lengths, True, passed, index, key=lambda n: bool(failing(n)))]
            return length, failing(length)[0]
        passed = index
    return None

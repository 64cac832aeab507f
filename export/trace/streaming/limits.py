"""One derivation for every length: the model's limit, and its Python branches on the length."""

from collections.abc import Hashable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from mdha.errors import InputError

from .capture import Program, Test, capture, descendants, name_of, traced
from .derivation import Derivation, derive
from .errors import LENGTH, TooLong, refused, refused_at
from .layout import RULES as MOVES
from .signature import Signature
from .terms import content

_MOST_REGIONS, _USUAL_LENGTH = 6, 11
_BRANCH = f"{LENGTH}: it computes something else on the other side of this test"


def derive_for_all_lengths(module: nn.Module, signature: Signature, limit: int) -> Derivation:
    """Up to `limit`, or to where the model's own code or tables end. Each side of a branch must compute the same."""
    lengths = np.arange(limit + 1)
    waiting, regions = lengths >= 2, list[tuple[Program, np.ndarray, Test | None]]()
    tries = [min(n, limit) for n in (max(signature.length, _USUAL_LENGTH), max(signature.length, 2))]
    branch: Test | None = None
    while waiting.any():
        length = _within_first_run(waiting) if regions else tries.pop(0)
        try:
            program = capture(module, signature, length)
        except InputError:
            if regions and length > signature.length:  # Its own check of the length, such as an assertion.
                limit = int(waiting.argmax()) - 1
                waiting[limit + 1 :] = False
            elif not tries or regions:
                raise
            continue
        inside = waiting.copy()
        for test in program.tests:
            if free_unbacked_symbols(test.expr) or any(map(program.symbols.get, test.expr.free_symbols)):
                continue
            same = (found := program.holds(test, lengths)) == found[length]
            if not same[2:].all() and not test.expr.is_Boolean and not test.expr.is_Relational:
                raise test.refusal(f"{LENGTH} (as in a Python loop over the tokens, or a scan)")
            branch = test if not (same | ~waiting).all() else branch
            inside &= same
        if program.pinned and inside.sum() > 1:
            raise refused_at(f"{LENGTH}: its code fixes it at {length}", "", "")
        regions.append((program, inside, branch))
        waiting &= ~inside
        if len(regions) > _MOST_REGIONS and branch:
            raise branch.refusal()
    derived = _agreed([(program, inside, test or branch) for program, inside, test in regions], limit)
    if derived.program.picks:
        _check_skipping(module, signature, derived)
    return derived


def _check_skipping(module: nn.Module, signature: Signature, derived: Derivation) -> None:
    """Whether a mask picks any token depends on later ones, so the answer must change nothing."""
    length, limit = derived.program.length, derived.terms.limit
    with suppress(InputError, TooLong):
        done, skipped = (derive(traced(module, signature, length, x), limit) for x in ("every row in vain", "no row"))
        if done.digest() == skipped.digest():
            return
    cause = "picks tokens, and the model computes something else where it picks none, which depends on later tokens"
    raise refused(cause, derived.program.picks[0])


def _within_first_run(waiting: np.ndarray) -> int:
    """A length near the first that is not covered, but away from the smallest sizes, which torch takes as special."""
    first = int(waiting.argmax())
    run = int(np.append(~waiting[first:], True).argmax())
    return first + min(run - 1, max(0, _USUAL_LENGTH - first))


def _agreed(regions: list[tuple[Program, np.ndarray, Test | None]], limit: int) -> Derivation:
    general = [(program, inside) for program, inside, _ in regions if not program.pinned]
    while True:
        reaching = [(int(inside[: limit + 1].nonzero()[0].max(initial=0)), program) for program, inside in general]
        if limit < 2 or not reaching:
            test = regions[0][2]
            raise test.refusal() if test else InputError("the model takes only one token, so it cannot generate")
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
            raise test.refusal(_BRANCH)
    for test in main.tests:
        on_source = any(main.symbols.get(symbol) for symbol in test.expr.free_symbols)
        if on_source and len(np.unique(main.holds(test, np.arange(2, limit + 1)))) > 1:
            raise test.refusal("branches on the source's length, which has no rule")
    _check_ids(derived)
    return derived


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
    values = (x for _, x in program.run(wanted, dict(zip(program.inputs, rows, strict=True))))
    numbers = {x for node in steps for x in node.args if isinstance(x, float)}
    return {*numbers, *(content(x.flatten()) for x in values if isinstance(x, Tensor))}


def source_vocabulary(derived: Derivation) -> int:
    """The rows of the smallest table that the source's ids are looked up in."""
    program = derived.program
    by_source = descendants(program.nodes, program.inputs[1:]) - descendants(program.nodes, program.inputs[:1])
    tables = [node.all_input_nodes[0].meta["val"].shape[0] for node in by_source if name_of(node) == "embedding"]
    return int(min(tables, default=len(derived.logits)))


def _check_ids(derived: Derivation) -> None:
    for term in derived.terms.all:
        by_id = term.kind == "lookup" and derived.terms.owners(term.args[0])[0].kind == "tokens"
        if by_id and len(term.data["table"]) < len(derived.logits):
            cause = f"embeds {len(term.data['table'])} ids, but the model gives logits for {len(derived.logits)}"
            raise refused(cause, term.node)

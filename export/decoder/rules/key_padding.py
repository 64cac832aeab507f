"""Key padding masks that the model computes from its own ids.

Whether a key is padding is known once its token is, so it is cached with the key, in some more channels. There
the query holds a large negative number, and the attention itself stays the plain one.
"""

import torch

from ..arithmetic import cast, pointwise
from ..bounds import HIDDEN
from ..ir import Cells, Terms
from ..key_reads import flags_of
from .attention_mask import NotFused, hides_all

_CHANNELS = 16  # Fused kernels take head sizes in such steps.


def key_cells(terms: Terms, cells: Cells, swapped: bool = False) -> list[Cells]:
    """What values of token pairs read of the key's token."""
    found = []
    for term in (x for x in terms.owners(cells) if x.dynamic and x.axes == 2 and not x.scored):
        if term.kind != "along":
            found += [x for arg in term.args for x in key_cells(terms, arg, swapped != (term.kind == "swapped"))]
        elif term.data["axis"] != swapped:
            found.append(term.args[0])
    return found


def without_padding(
    terms: Terms, biases: list[Cells], gates: list[Cells]
) -> tuple[Cells | None, list[Cells], list[Cells]]:
    """The cell that is true for a key that no query sees, if there is one, and the biases and gates for other keys."""
    read = [cells for x in biases + gates for cells in key_cells(terms, x)]
    if not read:
        return None, biases, gates
    flags = flags_of(terms, read)
    if flags is None or len(flags) != 1:
        raise NotFused
    flag = flags.pop()
    for hidden in (True, False):
        if hides_all(terms, [x for x in _assuming(terms, biases, flag, hidden) if not terms.is_dynamic(x)]):
            biases, gates = (_assuming(terms, x, flag, not hidden) for x in (biases, gates))
            if any(key_cells(terms, x) for x in biases):
                break
            cell = torch.tensor([flag])
            return cell if hidden else pointwise(terms, "logical_not", cell), biases, gates
    raise NotFused


def _assuming(terms: Terms, values: list[Cells], flag: int, state: bool) -> list[Cells]:
    """The same values for a key whose cell `flag` is `state`. What they read of the query's token stays."""

    def rebuilt(cells: Cells, swapped: bool) -> Cells:
        result = cells.clone()
        for term, at, local in terms.split(cells):
            if bool((cells[at] == flag).all()):
                result[at] = terms.constant(state)
            elif not term.dynamic or (term.kind == "along" and term.data["axis"] == swapped):
                continue
            elif term.kind == "along":
                result[at] = terms.along(rebuilt(term.args[0][local], swapped), term.data["axis"])
            elif term.kind == "swapped":
                result[at] = terms.swapped(rebuilt(term.args[0][local], not swapped))
            elif "options" in term.data:
                args = (rebuilt(x[local], swapped) for x in term.args)
                result[at] = pointwise(terms, term.kind, *args, **term.data["options"])
            elif term.kind == "cast":
                result[at] = cast(terms, rebuilt(term.args[0][local], swapped), term.dtype)
        return result

    return [rebuilt(x, False) for x in values]


def widened(terms: Terms, q: Cells, k: Cells, v: Cells, padding: Cells, scale: float) -> tuple[Cells, Cells, Cells]:
    """Each is [heads, size]. V's new channels only keep it as wide as K."""
    flags = cast(terms, padding, torch.float32).expand(len(k), _CHANNELS)
    penalty = terms.constant(2 * HIDDEN / scale / _CHANNELS).expand(len(q), _CHANNELS)
    return torch.cat([q, penalty], 1), torch.cat([k, flags], 1), torch.cat([v, flags], 1)

"""A trace of a user's module, and the shapes that torch.export's guards say it stands for."""

import functools
import operator
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from mdha.errors import InputError

from ..capture.checks import Decision, decisions
from ..capture.guards import Condition, Sizes
from ..capture.nodes import descendants, name_of
from ..capture.refusals import described
from ..capture.substitutes import for_whole_sequences
from ..capture.tracing import Trace, capture
from .examples import Examples

_MOVES = frozenset(
    """view _unsafe_view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand expand_as contiguous
    clone alias detach detach_ to type_as lift_fresh_copy transpose permute t mT slice narrow select pad constant_pad_nd
    cat concat zeros ones full empty new_zeros new_ones new_full new_empty dropout sym_size sym_numel
    _assert_tensor_metadata _assert_scalar""".split()  # noqa: SIM905
)
_SMOOTH = frozenset(
    """add sub rsub mul div neg matmul mm bmm baddbmm addmm linear einsum conv1d conv2d sum mean cumsum softmax
    log_softmax exp sin cos tanh sigmoid gelu silu layer_norm rms_norm scaled_dot_product_attention masked_fill where
    tril triu stack split split_with_sizes chunk unbind repeat flip roll copy zeros_like ones_like""".split()  # noqa: SIM905
)


@dataclass(eq=False)
class Region(Trace):
    conditions: list[Condition] = field(default_factory=list)

    @classmethod
    def around(cls, examples: Examples, sizes: Sizes) -> "Region":
        inputs = examples.to_trace(sizes)

        def call(module: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
            outputs = examples.outputs_of(module, dict(zip(inputs, tensors, strict=True)))
            if outputs.keys() != examples.outputs.keys():
                raise ValueError(f"it returns {', '.join(outputs)}, and for the example {', '.join(examples.outputs)}")
            return [outputs[name] for name in examples.outputs]

        substituted = functools.partial(for_whole_sequences, examples.traceable)
        trace = capture(examples.traceable, call, [*inputs.values()], examples.specs, substituted)
        trace.sizes = sizes
        region = cls(**vars(trace))
        region.error = region.error or region._branch_on_values()
        return region

    def checks(self) -> list[Decision]:
        assert self.program is not None
        return [x for x in decisions(self.program.graph, self.places) if x.is_check]

    def _branch_on_values(self) -> InputError | None:
        """A decision on the weights alone is the same for every request."""
        assert self.program is not None
        nodes, inputs = list(self.program.graph.nodes), self.program.graph_signature.user_inputs
        following = descendants(nodes, [node for node in nodes if node.name in inputs], by_shape=True)
        made = [x.place for x in decisions(self.program.graph, self.places) if not x.is_check and x.holds in following]
        for place in made + [x.place for x in self.lost]:
            if not (place and place.only_reports):
                return InputError(
                    f"cannot trace this model: {described(place)} decides by a tensor's values, so no one graph is "
                    "right; use torch.where, or a mask"
                )
        return None

    def operators(self) -> Counter[tuple[bool, str]]:
        """What the trace computes, apart from moving values, and whether that is smooth in the inputs' values."""
        assert self.program is not None
        counts: Counter[tuple[bool, str]] = Counter()
        inputs = self.program.graph_signature.user_inputs
        data: set[fx.Node] = set()
        for node in self.program.graph.nodes:
            name = name_of(node)
            if name != "sym_size" and (node.name in inputs or data.intersection(node.all_input_nodes)):
                data.add(node)
            scalar = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool | int | float)
            if node.op != "call_function" or name in _MOVES or scalar or node.target is operator.getitem:
                continue
            if node in data and name not in _SMOOTH:
                numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, float | int)]
                counts[False, f"{name} {numbers}"] += 1
            else:
                counts[True, name] += 1
        return counts

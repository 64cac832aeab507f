"""Attention in standard operators over the KV cache, for whatever the fused operator cannot compute.

Values of pairs are [B, T, W, channels], in fp32 from the mask on. Each reduction drops the keys after its query,
which `causality` has shown to change nothing.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from mdha.runtime.graph.expansions import split_heads

from .causality import LOWEST
from .emit import Domain, Writer
from .ir import Cells, Term, content
from .key_reads import as_one_head, grouped
from .onnx_ops import joined_bytes


class PlainAttentionWriter(Writer):
    def written(self, role: str, cached: Cells, x: Cells, rotation: Any) -> ir.Value:
        """The cache of the cells `cached`, with this step's rows in it."""
        raise NotImplementedError

    def over_keys(self, term: Term, domain: Domain) -> ir.Value:
        if term.kind == "scores":
            return self._scores(term, domain)
        op, domain = self.op, "source pairs" if term.data["cross"] else "pairs"
        if term.kind == "mixture":
            return self._mixture(term, domain)
        if term.kind == "sum of keys":
            return op("ReduceSum", self._or_zero(term.args[0], domain), [2], keepdims=0)
        scores = self._or_lowest(term.args[0], domain, term.data.get("causal", False))
        if term.kind == "weights":
            return op("Softmax", scores, axis=2)
        peak = op("ReduceMax", scores, [2])
        if term.kind == "logsumexp of keys":
            peak = op("Add", peak, op("Log", op("ReduceSum", op("Exp", op("Sub", scores, peak)), [2])))
        return op("Squeeze", peak, [2])

    def cached(self, cells: Cells, domain: Domain) -> ir.Value:
        dtype, count = self.terms.owners(cells)[0].dtype, len(cells)
        rows = self.op("Squeeze", self._window_of("key", as_one_head(self.terms, cells), domain), [1])
        if dtype.is_floating_point:
            return rows
        parts = [self.op("Slice", rows, [at * count], [(at + 1) * count], [2]) for at in range(dtype.itemsize)]
        return joined_bytes(self.op, parts, dtype)

    def _window_of(self, role: str, cells: Cells, domain: Domain) -> ir.Value:
        """[B, heads, W, size]."""
        if "source" in domain:
            cache = self.given[self.plan.state_of[f"cross_{role}", content(cells)].name]
        else:
            cache = self.written(role, cells, cells, None)
        return self.once(cache, lambda: self.op("Slice", cache, [0], self.op("Shape", self.window(domain)), [2]))

    def _scores(self, term: Term, domain: Domain) -> ir.Value:
        op, (q, k) = self.op, term.args[::-1] if domain.startswith("swapped") else term.args
        firsts, order = grouped(k)
        queries = split_heads(op, self.value(q[order].flatten()), *q.shape)
        keys = op("Transpose", self._window_of("key", k[firsts], domain), perm=[0, 1, 3, 2])
        scores = op("MatMul", op("Reshape", queries, [0, len(firsts), -1, q.shape[1]]), keys)
        return op("Transpose", self._unsorted(op("Reshape", scores, [0, len(q), -1, 0]), order), perm=[0, 2, 3, 1])

    def _mixture(self, term: Term, domain: Domain) -> ir.Value:
        op, (weights, v) = self.op, term.args
        firsts, order = grouped(v)
        rows = op("Transpose", self._or_zero(weights[order], domain), perm=[0, 3, 1, 2])
        mixed = op("MatMul", op("Reshape", rows, [0, len(firsts), -1, 0]), self._window_of("value", v[firsts], domain))
        mixed = self._unsorted(op("Reshape", mixed, [0, len(v), -1, v.shape[1]]), order)
        return op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, term.width])

    def _unsorted(self, x: ir.Value, order: Tensor) -> ir.Value:
        in_order = torch.equal(order, torch.arange(len(order)))
        return x if in_order else self.op("Gather", x, self.weight(order.argsort(), "heads"), axis=1)

    def _or_zero(self, cells: Cells, domain: Domain) -> ir.Value:
        return self.op("Where", self._seen(domain, False), self.as_float(cells, domain), np.float32(0))

    def _or_lowest(self, cells: Cells, domain: Domain, causal: bool) -> ir.Value:
        def make() -> ir.Value:
            scores = self.op("Max", self.as_float(cells, domain), np.float32(LOWEST))
            return self.op("Where", self._seen(domain, causal), scores, np.float32(2 * LOWEST))

        return self.once(("scores", content(cells), domain, causal), make)

    def _seen(self, domain: Domain, causal: bool) -> ir.Value:
        """[B, T, W, 1]."""
        op = self.op

        def make() -> ir.Value:
            keys = op("Unsqueeze", self.window(domain), [0, 1, 3])
            earlier = op("LessOrEqual", keys, op("Unsqueeze", self.places, [2, 3]))
            if "source" not in domain:
                return earlier
            real = op("Less", keys, op("Unsqueeze", self.given["source_counts"], [1, 2, 3]))
            return op("And", real, earlier) if causal else op("Expand", real, self.full_shape(domain))

        return self.once(("seen", domain, causal and "source" in domain), make)

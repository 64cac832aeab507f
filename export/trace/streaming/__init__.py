"""Deriving the KV cache and the convolution state from a decoder's cache-less forward pass.

`capture` traces one row of symbolic length. `derivation` follows time through every node, by the rules in
`layout`, `time_axis`, `elementwise`, `reductions`, `products`, `indexing` and `attention`, and so restates the
model for one token (`terms`, `flows`).
A node that no rule shows to be causal is refused. `plan` names the state, and `step_graph` writes the graph.
"""

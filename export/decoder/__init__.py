"""Deriving the KV cache and the convolution state from a decoder's cache-less forward pass.

`derive` follows time through every node of a captured program, by the `rules`, and so restates the model for one
token (`ir`, `time_tensor`). A node that no rule shows to be causal is refused. `state` names what is kept between
steps, and `step_graph` writes the graph.
"""

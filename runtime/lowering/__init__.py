"""Rewrites from the canonical graph to what a back end runs. The passes here serve several."""

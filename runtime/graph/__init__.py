"""Editing a graph, and the composite ops with their expansions."""

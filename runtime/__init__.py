"""Runs bundles. Nothing here imports torch."""

from .model import Completion, Model, Sequence, load

__all__ = ["Completion", "Model", "Sequence", "load"]

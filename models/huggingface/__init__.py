"""Hugging Face models. transformers reads its own files, and is imported only when one is opened."""

from .importers import imported, load_imported
from .pretrained import Pretrained, open_pretrained, pretrained_of
from .repository import is_pretrained

__all__ = ["Pretrained", "imported", "is_pretrained", "load_imported", "open_pretrained", "pretrained_of"]

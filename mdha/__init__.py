"""Export, verify, build and serve models with Multi-DConv-Head Attention."""

from mdha.errors import BackendError, BundleError, InputError, MdhaError, ParityError

__version__ = "0.1.0"

__all__ = ["BackendError", "BundleError", "InputError", "MdhaError", "ParityError"]

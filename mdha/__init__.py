"""Export, verify, build and serve models with Multi-DConv-Head Attention."""

import os
import pkgutil

from mdha.errors import BackendError, BundleError, InputError, MdhaError, ParityError

__version__ = "0.2.0"

# In a checkout, links in this folder lead editors and type checkers to the sub-packages. Where git made no
# links, as on Windows, the installed package has them.
__path__ = pkgutil.extend_path(__path__, __name__)

# onnxruntime and the hub client read these when they are imported. Both report usage unless told not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = ["BackendError", "BundleError", "InputError", "MdhaError", "ParityError"]

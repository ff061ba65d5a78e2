"""Distributed optimizers for PyTorch."""

from costep import _compatibility  # noqa: F401  (before any compiled module)
from costep._build import VERSION as __version__  # noqa: N811
from costep._errors import CommError, UsageError

__all__ = ["CommError", "UsageError", "__version__"]

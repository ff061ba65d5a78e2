"""Refuses to load the compiled modules under the wrong PyTorch."""

import torch

from costep._build import TORCH_MINOR


def require_torch(built_for: str, found: str) -> None:
    """Raise ImportError unless both versions have the same minor version."""
    if found.split(".")[:2] != built_for.split(".")[:2]:
        raise ImportError(
            f"costep was built for PyTorch {built_for}, but PyTorch {found} "
            f"is installed. Install PyTorch {built_for}, or rebuild costep "
            "from its source directory:\n"
            "  pip install --force-reinstall --no-deps --no-build-isolation ."
        )


require_torch(TORCH_MINOR, torch.__version__)

"""The torch.distributed back end "costep"."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist

from costep import _comm
from costep._thread_globals import current_rank


def _create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    thread = current_rank()
    shared = thread.shared if thread else None
    return _comm.create_backend(store, rank, size, timeout, shared)


def register() -> None:
    """Makes the back end known. PyTorch's entry point calls this too."""
    dist.Backend.register_backend("costep", _create, devices=["cpu"])

"""Checkpoints that load on any number of ranks, and in any placement.

>>> import tempfile, torch
>>> folder = tempfile.TemporaryDirectory()
>>> model = torch.nn.Linear(2, 1)
>>> optimizer = torch.optim.AdamW(model.parameters())
>>> save({"model": model, "optimizer": optimizer, "step": 7}, folder.name)
>>> state = {"model": model, "optimizer": optimizer, "step": 0}
>>> load(state, folder.name)
>>> state["step"]
7
>>> list(read(folder.name)["model"])
['weight', 'bias']
>>> folder.cleanup()
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from concurrent.futures import Future
from typing import Any

import torch.distributed as dist

from costep import _checkpoint, _comm, _groups
from costep._errors import CheckpointError, CommError, UsageError
from costep._per_rank import PerRank
from costep.checkpoint._entries import state_parts
from costep.checkpoint._future import SaveFuture

__all__ = [
    "CheckpointError",
    "PerRank",
    "async_save",
    "exists",
    "load",
    "read",
    "save",
]

_Path = str | os.PathLike[str]


def save(
    state: Mapping[str, Any],
    directory: _Path,
    *,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Replace the checkpoint in `directory`, or else leave it whole.

    Every rank of the group calls this, between two steps, and writes a share.
    An error on one rank is an error on all.

    Args:
        state: Models, optimizers, objects with `state_dict()`, generators,
            remote modules and references, and plain data, by name.
        directory: The same on all ranks, on a file system that they share.
        process_group: By default the world, if there is one.
        no_dist: Save from this process alone.
    """
    group = _group(process_group, no_dist)
    path = os.fsencode(directory)
    with _wrapping_errors("cannot save to", directory):
        _checkpoint.save(lambda: state_parts(state), path, group)


def async_save(
    state: Mapping[str, Any],
    directory: _Path,
    *,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> Future[None]:
    """As `save`, but return once the state is copied, and write it meanwhile.

    Later calls reuse the copy's memory. The next save or load waits for this
    one, and so does the process's exit. An error that the future has not shown
    by then is raised by the next save.

    The copy stays allocated until the calling thread ends. Owners of remote
    parameters write their files before this returns.

    >>> import tempfile, torch
    >>> weight = torch.ones(2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     saving = async_save({"weight": weight}, folder)
    ...     weight += 1
    ...     saving.result()
    ...     read(folder)
    {'weight': tensor([1., 1.])}
    """
    group = _group(process_group, no_dist)
    path = os.fsencode(directory)
    with _wrapping_errors("cannot save to", directory):
        native = _checkpoint.async_save(lambda: state_parts(state), path, group)
    return SaveFuture(native)


def load(
    state: MutableMapping[str, Any],
    directory: _Path,
    *,
    process_group: dist.ProcessGroup | None = None,
    no_dist: bool = False,
) -> None:
    """Restore the entries of `state` on every rank, or else on none.

    Objects and tensors are changed in place, and other values are replaced in
    `state`. The checkpoint may have more entries. The arguments are those of
    `save`.
    """
    group = _group(process_group, no_dist)
    path = os.fsencode(directory)
    with _wrapping_errors("cannot load", directory):
        _checkpoint.load(lambda: state_parts(state), path, group)


def exists(directory: _Path) -> bool:
    """Whether a save to `directory` has ever been completed.

    Raises:
        CheckpointError: It has a checkpoint's tensors, but not its manifest.
    """
    return _checkpoint.exists(os.fsencode(directory))


def read(
    directory: _Path,
    names: Iterable[str] | None = None,
    *,
    rank: int | None = None,
) -> dict[str, Any]:
    """The entries in `names`, or all, as plain data with whole CPU tensors.

    Models and optimizers come as the state dicts of `torch.nn` and
    `torch.optim`. With `rank` they are as that rank saved them. Without, a
    value that differs by rank is merged if it was declared so, and is otherwise
    refused. This needs no process group.

    A scheduler's dict has the additional key "class".
    """
    if names is not None:
        names = [names] if isinstance(names, str) else list(names)
    path = os.fsencode(directory)
    with _wrapping_errors("cannot read", directory):
        return _checkpoint.read(path, names, rank)


@contextlib.contextmanager
def _wrapping_errors(action: str, directory: _Path) -> Iterator[None]:
    """Gives the rank whose entry raises the error that the other ranks get."""
    try:
        yield
    except (CheckpointError, CommError, UsageError):
        raise
    except Exception as error:
        raise CheckpointError(
            f'{action} "{directory}": {type(error).__name__}: {error}'
        ) from error


def _group(
    process_group: dist.ProcessGroup | None, no_dist: bool
) -> _comm.Group | None:
    if no_dist and process_group is not None:
        raise UsageError("no_dist=True and a process_group exclude each other")
    if no_dist or (process_group is None and not dist.is_initialized()):
        return None
    return _groups.native(process_group)

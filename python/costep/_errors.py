"""The exception families. The compiled modules raise these."""

from torch.distributed import DistBackendError


class Error(RuntimeError):
    """The base class of every exception of costep's."""


class UsageError(Error, ValueError):
    """The caller's mistake: a bad argument, or calls in the wrong order."""


class CommError(Error, DistBackendError):
    """A failure of communication: a dead, late or disagreeing peer."""


class CheckpointError(Error):
    """A checkpoint cannot be written, or is missing, damaged or mismatched."""


def as_failure(error: BaseException, rank: int) -> BaseException:
    """What a rank's exception means to its caller, who should not exit too."""
    if not isinstance(error, SystemExit):
        return error
    failure = RuntimeError(f"rank {rank} called sys.exit({error.code!r})")
    return failure.with_traceback(error.__traceback__)


def add_note(error: BaseException, note: str) -> None:
    """BaseException.add_note, which Python 3.10 lacks."""
    error.__dict__.setdefault("__notes__", []).append(note)

"""Exceptions on their way from a callee to its caller."""

import contextlib
import pickle
import traceback
from types import TracebackType

from costep._errors import CommError, UsageError

_CPP_TWINS: dict[bytes, type[Exception]] = {
    b"costep::UsageError": UsageError,
    b"costep::CommError": CommError,
    b"costep::rpc::TimeoutError": CommError,
    b"std::invalid_argument": ValueError,
    b"std::domain_error": ValueError,
    b"std::out_of_range": IndexError,
    b"std::bad_alloc": MemoryError,
    b"c10::ValueError": ValueError,
    b"c10::IndexError": IndexError,
    b"c10::TypeError": TypeError,
    b"c10::NotImplementedError": NotImplementedError,
}


def _try_dumps(obj: object) -> bytes:
    try:
        return pickle.dumps(obj)
    except Exception:
        return b""


def _try_loads(data: bytes) -> object:
    try:
        return pickle.loads(data)
    except Exception:
        return None


def describe(
    error: BaseException, trace: TracebackType | None
) -> tuple[bytes, ...]:
    """The type, message and traceback, and a pickle for `rebuild`."""
    report = traceback.TracebackException(type(error), error, trace)
    # The last lines repeat the message, which would double at every hop.
    lines = list(report.format())
    ending = list(report.format_exception_only())
    if lines[-len(ending) :] == ending:
        del lines[-len(ending) :]
    texts = type(error).__qualname__, str(report), "".join(lines).rstrip()
    # Each is pickled alone, since the caller may be able to load only some.
    classes = [_try_dumps(cls) for cls in type(error).__mro__]
    attributes = {key: _try_dumps(v) for key, v in vars(error).items()}
    encoded = (text.encode(errors="backslashreplace") for text in texts)
    return *encoded, pickle.dumps((classes, attributes))


class _Verbatim(str):
    """Shows as it is, even in a KeyError, which shows its argument's repr."""

    __repr__ = str.__str__


def _instance(cls: type[Exception], text: str) -> Exception:
    """Calls no constructor, whose arguments are unknown."""
    error = cls.__new__(cls)
    error.args = (_Verbatim(text),)
    return error


def _showing(
    cls: type[Exception], text: str, attributes: dict[str, object]
) -> Exception:
    """An instance of `cls`, or if need be of a subclass, that shows `text`."""
    error = _instance(cls, text)
    vars(error).update(attributes)
    with contextlib.suppress(Exception):
        if text in str(error):
            return error
    members = {"__str__": lambda _: text, "__module__": cls.__module__}
    error = _instance(type(cls.__name__, (cls,), members), text)
    vars(error).update(attributes)
    return error


def rebuild(
    name: bytes, message: bytes, trace: bytes, worker: str, pickled: bytes
) -> Exception:
    """An exception of the nearest class that is known here."""
    name_text, message_text, trace_text = (
        part.decode(errors="backslashreplace")
        for part in (name, message, trace)
    )
    text = f"{message_text}\n{name_text} on worker {worker!r}\n{trace_text}"
    if not pickled:
        return _showing(_CPP_TWINS.get(name, RuntimeError), text, {})
    classes, attributes = pickle.loads(pickled)
    attributes = {key: _try_loads(v) for key, v in attributes.items() if v}
    for cls in map(_try_loads, classes):
        # A remote SystemExit or KeyboardInterrupt must not end the caller.
        if isinstance(cls, type) and issubclass(cls, Exception):
            with contextlib.suppress(Exception):
                return _showing(cls, text, attributes)
    return RuntimeError(text)

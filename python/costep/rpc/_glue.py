"""What the compiled module calls."""

from pickle import dumps as dumps_plain
from pickle import loads

from costep.rpc._exceptions import describe, rebuild
from costep.rpc._pickling import dumps
from costep.rpc._rref import RRef, wrap_reference

__all__ = [
    "RRef",
    "describe",
    "dumps",
    "dumps_plain",
    "loads",
    "rebuild",
    "wrap_reference",
]

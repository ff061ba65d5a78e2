"""Seeded changes to a checkpoint, which is given as its files by name."""

import copy
import json
import struct
from collections.abc import Iterator
from random import Random
from typing import Any

from .samples import MANIFEST

Files = dict[str, bytes]

_MASK = 2**64 - 1
_P1, _P2, _P3 = 0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9
_P4, _P5 = 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5

_EXTREMES: list[Any] = [
    *(None, True, "", "../x", "\0", [], {}, -1, 0, 1, 0.5, -1e308),
    *(2**31, 2**40, 2**62, 2**63 - 1, -(2**63), [2**32, 2**32], [0, 2**62]),
    *({"$float": "nan"}, {"$absent": None}, {"$mean": []}, {"$keep": None}),
]


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value << bits | value >> 64 - bits) & _MASK


def _round(state: int, word: int) -> int:
    return _rotate(state + word * _P2, 31) * _P1 & _MASK


def checksum(data: bytes) -> str:
    """XXH64, for 32 bytes or more."""
    at = len(data) // 32 * 32
    lanes = [_P1 + _P2, _P2, 0, -_P1]
    for words in struct.iter_unpack("<4Q", data[:at]):
        lanes = list(map(_round, lanes, words))
    state = sum(map(_rotate, lanes, (1, 7, 12, 18)))
    for lane in lanes:
        state = (state ^ _round(0, lane)) * _P1 + _P4
    state += len(data)
    for width in (8, 4, 1):
        while at + width <= len(data):
            word = int.from_bytes(data[at : at + width], "little")
            at += width
            if width == 8:
                state = _rotate(state ^ _round(0, word), 27) * _P1 + _P4
            elif width == 4:
                state = _rotate(state ^ word * _P1, 23) * _P2 + _P3
            else:
                state = _rotate(state ^ word * _P5, 11) * _P1
    for bits, factor in ((33, _P2), (29, _P3), (32, 1)):
        state &= _MASK
        state = (state ^ state >> bits) * factor
    return f"{state:016x}"


def damage(files: Files, draw: Random) -> None:
    """An accident, which checksums must find if it matters."""
    name, other = draw.sample(sorted(files), 2)
    data = files.pop(name)
    at = draw.randrange(len(data))
    head, tail = data[:at], data[at + 1 :]
    results = [
        head + bytes([data[at] ^ 1 << draw.randrange(8)]) + tail,
        (head + bytes(512) + data[at + 512 :])[: len(data)],
        head + tail,
        head,
        data + tail,
        files[other],
    ]
    if draw.random() < 0.95:
        files[name] = draw.choices(results, [8, 2, 1, 1, 1, 1])[0]


def _places(node: Any) -> Iterator[tuple[Any, Any]]:
    """Each container in a JSON tree, with each of its keys."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def _edit(tree: Any, draw: Random) -> None:
    places = list(_places(tree))
    # By key first, or the many pieces of tensors would get nearly every edit.
    key = draw.choice(list(dict.fromkeys(key for _, key in places)))
    alike = [holder for holder, other in places if other == key]
    holder = draw.choice(alike)
    anywhere, any_key = draw.choice(places)
    old = holder[key]
    results = [
        draw.choice(_EXTREMES),
        draw.choice(alike)[key],
        anywhere[any_key],
        old + draw.choice([-1, 1]) if isinstance(old, int) else [old],
        old[::-1] + old[: draw.randrange(2)] if isinstance(old, list) else old,
        {"$ranks": {"values": [old, anywhere[any_key]], "on_resize": "mean"}},
    ]
    if draw.random() < 0.15:
        del holder[key]
    else:
        holder[key] = copy.deepcopy(draw.choice(results))


def forge(files: Files, draw: Random) -> None:
    """An edit of the manifest or a header, with checksums that agree."""
    content = json.loads(files[MANIFEST])["content"]
    if draw.random() < 0.1:
        short = draw.choice(sorted(content["files"]))
        name = f"costep-{content['id']}-{short}.safetensors"
        end = 8 + int.from_bytes(files[name][:8], "little")
        header = json.loads(files[name][8:end])
        _edit(header, draw)
        text = json.dumps(header).encode().ljust(32)
        start = len(text).to_bytes(8, "little") + text
        files[name] = start + files[name][end:]
        listed = {"bytes": len(files[name]), "header_checksum": checksum(start)}
        content["files"][short] = listed
    else:
        for _ in range(draw.choice([1, 1, 2, 3])):
            _edit(content, draw)
    text = json.dumps(content).encode().ljust(32)
    form = b'{"format":"costep-checkpoint","version":1,'
    form += b'"checksum":"%s","content":%s}'
    files[MANIFEST] = form % (checksum(text).encode(), text)

"""A real text for the byte transformer of the examples.

It is the King James Bible, 4.4 MB, from Debian's package bible-kjv.
"""

import math
import shutil
import subprocess
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from examples.byte_transformer import CONTEXT

MISSING = "needs the text: sudo apt install bible-kjv"


class Text(NamedTuple):
    """Of every 200 windows, one is for tuning, and one for the result."""

    training: torch.Tensor
    validation: torch.Tensor
    test: torch.Tensor


def is_installed() -> bool:
    return shutil.which("bible") is not None


def read() -> Text:
    data = subprocess.check_output(["bible", "-f", "Gen1:1-Rev22:21"])
    whole = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    pages = whole.unfold(0, 200 * (CONTEXT + 1), 200 * (CONTEXT + 1))
    windows = pages.unflatten(1, (200, -1))
    return Text(windows[:, 2:].flatten(), windows[:, 0], windows[:, 1])


def batch(
    text: torch.Tensor, rows: int, generator: torch.Generator
) -> torch.Tensor:
    windows = text.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (rows,), generator=generator)]


def bits(
    model: Callable[[torch.Tensor], torch.Tensor], windows: torch.Tensor
) -> torch.Tensor:
    """The loss, in bits a byte."""
    logits = model(windows[:, :-1].long()).flatten(0, 1).float()
    return F.cross_entropy(logits, windows[:, 1:].long().flatten()) / math.log(
        2
    )


def schedule(step: int, steps: int) -> float:
    """The factor of the rate: it rises for 50 steps, and falls to 0."""
    return min((step + 1) / 50, (steps - step) / (steps - 50))

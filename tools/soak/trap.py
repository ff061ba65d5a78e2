"""Seeded plans of a fault, and the trap that delivers one."""

import ctypes
import math
import os
import random
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from . import reference
from .processes import LIBC
from .training import LOCAL_SGD, ON_THE_OWNER, PLACEMENTS

STEPS = 12
SAVES = (1, 5, 6, 11)  # the last makes every survivor meet the victim again


@dataclass(frozen=True)
class Plan:
    """A job, and the fault that one of its ranks suffers."""

    placement: str
    backend: str
    store: str
    size: int
    victim: int
    signal: signal.Signals
    phase: str
    step: int
    instant: float
    """From 0 to 1: how far into the phase the fault comes."""

    def __str__(self) -> str:
        return (
            f"{self.placement}, {self.backend}, {self.store} store, "
            f"{self.signal.name} to rank {self.victim} of {self.size} "
            f"in {self.phase} at step {self.step}"
        )


def plan_of(seed: int) -> Plan:
    draw = random.Random(seed)
    placement = PLACEMENTS[seed % len(PLACEMENTS)]
    backend = draw.choice(["local"] * 4 + ["gloo", "tiered"])
    backend = "ZeroMQ" if placement == ON_THE_OWNER else backend
    size = 4 if placement == "hierarchical" or backend == "tiered" else 3
    middle = range(3, STEPS - 1)
    turns = [s for s in middle if reference.averaged_ranks(placement, s, size)]
    steps = {
        "start-up": [0],
        "forward": list(middle),
        "backward": list(middle),
        "step": [step for step in middle if step not in turns],
        "checkpoint": list(SAVES[1:-1]),
        "shutdown": [STEPS],
    }
    if placement in LOCAL_SGD:
        steps["averaging"] = turns
    if placement == "in backward":
        del steps["step"]
    phase = draw.choice(list(steps))
    plan = Plan(
        placement,
        backend,
        draw.choice(["file", "TCP"]),
        size,
        draw.randrange(size),
        draw.choice([signal.SIGKILL, signal.SIGSTOP]),
        phase,
        draw.choice(steps[phase]),
        draw.random(),
    )
    # A rank that froze with the file store's lock would block the others inside
    # c10d, which has no time-out for that.
    if plan.signal == signal.SIGSTOP and phase in ("start-up", "shutdown"):
        return replace(plan, store="TCP")
    return plan


def set_timer(number: int, seconds: float) -> int:
    """Has the kernel signal this process, whatever it then does. Its id."""
    event = (ctypes.c_int * 16)(0, 0, number)  # a sigevent of SIGEV_SIGNAL
    delay = divmod(math.ceil(seconds * 1e9) + 1, 10**9)
    setting = (ctypes.c_long * 4)(0, 0, *delay)
    timer = ctypes.c_void_p()
    if LIBC.timer_create(
        time.CLOCK_MONOTONIC, event, ctypes.byref(timer)
    ) or LIBC.timer_settime(timer, 0, setting, None):
        raise OSError(ctypes.get_errno(), "cannot set a timer")
    return os.getpid()


class Trap:
    """Times the phases of a rank, and springs within the planned one.

    `arm(phase)` gives the victim's `set_timer`, if this rank is to call it. If
    the phase ends before the timer, the signal is sent then.
    """

    def __init__(
        self,
        plan: Plan,
        note: Callable[[str, object], None],
        arm: Callable[[str], Callable[[int, float], int] | None],
    ) -> None:
        self.plan, self.note, self.arm = plan, note, arm
        self.step = 0
        # These two happen once, so they cannot be timed beforehand. The others
        # are taken to last as long as they did the last time.
        self.seconds = {
            "start-up": 0.2 * plan.instant,
            "shutdown": 0.002 * plan.instant,
        }

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        plan = self.plan
        due = (phase, self.step) == (plan.phase, plan.step)
        arm = self.arm(phase) if due else None
        if arm:
            delay = plan.instant * self.seconds.get(phase, 0)
            self.note("fault", time.monotonic() + delay)
            victim = arm(plan.signal, delay)
        start = time.monotonic()
        yield
        self.seconds[phase] = time.monotonic() - start
        if arm:
            self.note("outran", time.monotonic())
            os.kill(victim, plan.signal)

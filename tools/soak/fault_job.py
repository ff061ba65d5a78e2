"""Runs the job of a plan, and collects what each rank went through."""

import os
import pickle
import signal
import socket
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from costep import CommError, checkpoint, rpc

from . import processes, training
from .trap import SAVES, STEPS, Plan, Trap, set_timer

TIMEOUT = 5.0
"""Of the job's waits, in seconds."""

Notes = defaultdict[str, list[Any]]
"""What a rank has noted, by kind."""


class _Rank:
    def __init__(self, plan: Plan, rank: int, folder: Path, url: str) -> None:
        self.plan, self.rank, self.folder, self.url = plan, rank, folder, url
        self.remote = plan.placement == training.ON_THE_OWNER
        self.trap = Trap(plan, self.note, self.arm)
        self.cleanup = ExitStack()

    def note(self, kind: str, value: object) -> None:
        with (self.folder / f"notes{self.rank}").open("ab") as file:
            file.write(pickle.dumps((kind, value)))

    def arm(self, phase: str) -> Callable[[int, float], int] | None:
        """Under RPC only the trainer knows when a phase of a step begins."""
        victim = self.plan.victim
        stepping = self.remote and phase not in ("start-up", "shutdown")
        if stepping and victim != self.rank:
            return lambda *args: rpc.rpc_sync(victim, set_timer, args)
        return set_timer if victim == self.rank else None

    def start(self) -> training.Replica | training.Trainer | None:
        join = training.join_workers if self.remote else training.join_group
        join(self.url, self.rank, self.plan.size, TIMEOUT)
        if not self.remote:
            return training.Replica(self.plan.placement, self.cleanup)
        return training.Trainer(0, self.plan.size) if self.rank == 0 else None

    def train(self) -> None:
        with self.trap("start-up"):
            job = self.start()
        for step in range(STEPS):
            if job is None:
                break
            self.trap.step = step
            job.step(step, self.trap)
            self.note("weights", job.weights().numpy())
            if step in SAVES:
                with self.trap("checkpoint"):
                    state = {**job.entries(), "step": step}
                    checkpoint.save(state, self.folder / "checkpoint")
                self.note("saved", step)
        if self.remote:
            self.await_trainer()
        self.trap.step = STEPS
        with self.trap("shutdown"):
            del job
            self.leave()

    def await_trainer(self) -> None:
        """Keeps an owner's shutdown from beginning before the steps do."""
        if (self.plan.phase, self.plan.victim) == ("shutdown", self.rank):
            last, end = self.folder / "notes0", time.monotonic() + 3 * TIMEOUT
            while time.monotonic() < end and (
                SAVES[-1] not in _read_notes(last)["saved"]
            ):
                time.sleep(0.005)

    def leave(self) -> None:
        if self.remote:
            rpc.shutdown()
        else:
            dist.destroy_process_group()

    def run(self) -> None:
        output = os.open(self.folder / "output", os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 2)
        os.chdir(self.folder / "scratch")
        os.environ.update(TMPDIR=os.getcwd(), GLOO_SOCKET_IFNAME="lo")
        if self.plan.store == "TCP":
            host, port = self.url.removeprefix("tcp://").split(":")
            os.environ.update(MASTER_ADDR=host, MASTER_PORT=port)
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        if self.plan.backend == "gloo":
            os.environ["COSTEP_BACKEND"] = "gloo"
        if self.plan.backend == "tiered":
            os.environ["COSTEP_HOST"] = f"host{self.rank // 2}"
        before = processes.usage()
        try:
            self.train()
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            self.note("error", (time.monotonic(), text))
        with suppress(CommError):
            self.cleanup.close()
        # After a failure this raises again, or finds nothing to leave.
        with suppress(RuntimeError, ValueError, AssertionError):
            self.leave()
        # RPC keeps its connection to the store, for a new start.
        kept = before.descriptors + (self.remote and self.plan.store == "TCP")
        self.note("held", _excess(before._replace(descriptors=kept)))


def _excess(before: processes.Usage) -> dict[str, int]:
    """What the process holds and did not before, once it has settled."""
    for pause in (0, 0.05, 0.5, 2):
        time.sleep(pause)
        now = processes.usage()
        excess = {
            name: more
            for name in ("descriptors", "threads", "segments")
            if (more := getattr(now, name) - getattr(before, name)) > 0
        }
        if not excess:
            break
    return excess


def _read_notes(path: Path) -> Notes:
    notes: Notes = defaultdict(list)
    ends = (FileNotFoundError, EOFError, pickle.UnpicklingError)
    with suppress(*ends), path.open("rb") as file:
        while True:
            kind, value = pickle.load(file)
            notes[kind].append(value)
    return notes


def run(plan: Plan, folder: Path, patience: float) -> list[Notes]:
    """Each rank's notes, and its "status": None if it had to be killed."""
    (folder / "scratch").mkdir()
    (folder / "output").touch()
    with ExitStack() as stack:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            host, port = listener.getsockname()
            tcp = plan.store == "TCP"
            url = f"tcp://{host}:{port}" if tcp else f"file://{folder}/store"
            ranks = [_Rank(plan, r, folder, url) for r in range(plan.size)]
            pids = [stack.enter_context(processes.forked(r.run)) for r in ranks]
            # As under torchrun, the launcher serves the store. Its thread must
            # not start before the forks.
            serve = partial(dist.TCPStore, host, port, is_master=True)
            store = tcp and serve(master_listen_fd=os.dup(listener.fileno()))
        end = time.monotonic() + patience
        while None in (statuses := list(map(processes.status, pids))):
            if time.monotonic() > end:
                for pid in pids:
                    os.kill(pid, signal.SIGUSR1)  # prints its stack
                time.sleep(0.5)
                break
            time.sleep(0.03)
    del store
    notes = [_read_notes(folder / f"notes{r}") for r in range(plan.size)]
    for own, status in zip(notes, statuses, strict=True):
        own["status"].append(status)
    return notes

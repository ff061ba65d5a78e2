"""Elastic jobs under kills, freezes and cut links, at any moment."""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import costep
from tests.support import Host, NoNamespacesError, two_hosts

from . import elastic_job, processes
from .report import Report, Request

JOBS, FAULTS, STEPS = 125, 8, 60
SILENCE = 0.4
PORT = 29400  # in a namespace of the job's own
NEW_NETWORK = 0x40000000


@dataclass
class Job:
    """It cannot take its last step before the file "go" exists."""

    mode: str
    folder: Path
    hosts: list[Host]
    stack: ExitStack
    options: dict[str, Any]
    ranks: dict[int, int] = field(default_factory=dict)  # by process, the host

    def start(self, host: int) -> None:
        body = partial(self._train, host)
        self.ranks[self.stack.enter_context(processes.forked(body))] = host

    def serve(self) -> None:
        self._enter(0)
        store = dist.TCPStore(
            "127.0.0.1", PORT, None, True, wait_for_workers=False
        )
        while store:
            signal.pause()

    def _enter(self, host: int) -> None:
        log = os.open(
            self.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND
        )
        os.dup2(log, 2)
        if self.hosts:
            space = os.open(f"/run/netns/{self.hosts[host].name}", os.O_RDONLY)
            if processes.LIBC.setns(space, NEW_NETWORK) != 0:
                raise OSError("cannot enter the host")

    def _train(self, host: int) -> None:
        self._enter(host)
        os.environ["COSTEP_STORE"] = (
            f"{self.hosts[0].address}:{PORT}"
            if self.hosts
            else str(self.folder / "store")
        )

        def step(state: Any, index: int, group: dist.ProcessGroup) -> None:
            elastic_job.step(state, index, group)
            if not (self.folder / "go").exists():
                time.sleep(0.02)
                while index == STEPS - 1 and not (self.folder / "go").exists():
                    time.sleep(0.01)
                    dist.barrier()

        try:
            state = costep.elastic.run(
                lambda _: elastic_job.build(self.mode),
                step,
                STEPS,
                silence=SILENCE,
                patience=60,
                timeout=60,
                **self.options,
            )
        except SystemExit:
            return
        elastic_job.keep_weights(state, self.folder)


def disturb(job: Job, draw: random.Random) -> str:
    """One fault. Half of them come so soon that they meet the last recovery."""
    time.sleep(draw.choice([draw.uniform(0, 0.06), draw.uniform(0, 0.5)]))
    kind = draw.choice(["kill", "kill", "freeze", *["cut"] * bool(job.hosts)])
    victim = draw.choice(list(job.ranks))
    lasts = draw.uniform(0, 3 * SILENCE)
    if kind == "cut":
        job.hosts[1].cut_link()
        time.sleep(lasts)
        job.hosts[1].ip("link", "set", "link0", "up")
    elif kind == "freeze":
        os.kill(victim, signal.SIGSTOP)
        time.sleep(lasts)
        os.kill(victim, signal.SIGCONT)
    else:
        os.kill(victim, signal.SIGKILL)
        time.sleep(lasts / 8)
        job.start(job.ranks.pop(victim))
    return kind


def troubles_of(job: Job) -> list[str]:
    end = time.monotonic() + 200
    while None in (codes := list(map(processes.status, job.ranks))):
        if time.monotonic() > end:
            for pid in job.ranks:
                os.kill(pid, signal.SIGUSR1)  # which prints its stack
            time.sleep(1)
            return ["it hangs"]
        time.sleep(0.02)
    troubles = [f"a rank ended with {code}" for code in codes if code]
    expected = elastic_job.reference(job.mode, STEPS)
    results = [torch.load(file) for file in job.folder.glob("weights*")]
    if not results:
        troubles.append("no rank has finished")
    if not all(torch.allclose(each, expected, 0, 1e-9) for each in results):
        troubles.append("the weights are wrong")
    return troubles


def run_job(seed: int, counts: Counter[str]) -> list[str]:
    draw = random.Random(seed)
    mode = elastic_job.MODES[seed % len(elastic_job.MODES)]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options: dict[str, Any] = {"snapshot_every": draw.choice([None, 1, 4])}
        if draw.random() < 0.3:
            options |= {"directory": folder / "saved", "save_every": 0.1}
        hosts = []
        if draw.random() < 0.3:
            try:
                hosts = stack.enter_context(two_hosts())
            except NoNamespacesError:
                counts["jobs without their two hosts"] += 1
        job = Job(mode, folder, hosts, stack, options)
        if hosts:
            stack.enter_context(processes.forked(job.serve))
        for rank in range(draw.choice([3, 4])):
            job.start(rank % 2)
        counts.update(disturb(job, draw) for _ in range(FAULTS))
        (folder / "go").touch()
        troubles = troubles_of(job)
        log = (folder / "log").read_text()
        counts["changes of ranks"] += log.count("training goes on")
        counts["starts from step 0"] += log.count("no snapshot has survived")
        if troubles:
            print(log, file=sys.stderr)
    if processes.children():
        troubles.append("a process is left")
    return [f"elastic --seed {seed} ({mode}): {each}" for each in troubles]


def run(request: Request) -> Report:
    processes.adopt_orphans()
    costep.optim.SGD([torch.zeros(1)]).step()  # its imports, before the forks
    seeds = request.seeds or range(request.share_of(JOBS))
    counts: Counter[str] = Counter(jobs=len(seeds))
    before = set(os.listdir("/dev/shm"))
    failures = [text for seed in seeds for text in run_job(seed, counts)]
    # LLVM's OpenMP leaves a mark for each process that is killed.
    left = {*os.listdir("/dev/shm")} - before
    failures += [f"{n} is left" for n in left if not n.startswith("__KMP_")]
    return Report([("what", "count"), *counts.items()], failures)

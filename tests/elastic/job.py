"""Starts an elastic job on forked processes, and checks how it ends."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing import assert_close

import costep
from tools.soak import elastic_job, processes

STEPS = 30


class Job:
    def __init__(self, stack, mode, options):
        self.stack, self.mode, self.pids = stack, mode, []
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.store = str(self.folder / "store")
        self.options = {"snapshot_every": 4, "silence": 1} | options

    def start(self, ranks, before=lambda *_: None, build=None, steps=STEPS):
        """`before` runs ahead of each step."""

        def step(state, index, group):
            before(index, group)
            elastic_job.step(state, index, group)

        def main():
            flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
            os.dup2(os.open(self.folder / "log", flags), 2)
            os.environ.update(
                COSTEP_STORE=self.store, RANK="0", WORLD_SIZE=str(ranks)
            )
            building = build or (lambda _: elastic_job.build(self.mode))
            try:
                state = costep.elastic.run(
                    building, step, steps, **self.options
                )
            except SystemExit:
                return
            dist.barrier()  # the last group is still there
            elastic_job.keep_weights(state, self.folder)

        for _ in range(ranks):
            self.pids.append(self.stack.enter_context(processes.forked(main)))

    def once(self, name):
        """True for the first rank to ask."""
        try:
            (self.folder / name).mkdir()
        except FileExistsError:
            return False
        return True

    def kills(self, at, *ranks):
        def before(index, group):
            rank = group.rank()
            if index == at and rank in ranks and self.once(f"{at}-{rank}"):
                os.kill(os.getpid(), signal.SIGKILL)

        return before

    def pauses(self, at):
        """Holds the job back a little in each step from `at` until "go"."""

        def before(index, _group):
            if index >= at:
                self.once("paused")
                time.sleep(0 if (self.folder / "go").exists() else 0.2)

        return before

    def wait(self, until=None):
        def have_ended():
            return None not in map(processes.status, self.pids)

        for _ in range(6000):
            if (until or have_ended)():
                return sorted(filter(None, map(processes.status, self.pids)))
            time.sleep(0.01)
        raise TimeoutError(self.log)

    def wait_for(self, name):
        self.wait((self.folder / name).exists)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def assert_right(self, finishers):
        results = [torch.load(file) for file in self.folder.glob("weights*")]
        expected = elastic_job.reference(self.mode, STEPS)
        assert_close(results, [expected] * finishers, rtol=0, atol=1e-9)


@contextmanager
def new_job(mode="sharded", **options):
    with ExitStack() as stack:
        job = Job(stack, mode, options)
        try:
            yield job
        except AssertionError as error:
            raise AssertionError(job.log) from error

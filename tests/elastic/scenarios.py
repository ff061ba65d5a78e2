"""Elastic jobs in which one thing goes wrong. Each rank is a forked process.

python -m tests.elastic.scenarios NAME...
"""

import os
import re
import signal
import sys
import time

import torch
import torch.distributed as dist

import costep
from costep.checkpoint import PerRank
from tests.elastic.job import STEPS, new_job
from tests.support import free_port
from tools.soak import elastic_job, processes


def every_mode_survives_a_death():
    for mode in elastic_job.MODES:
        with new_job(mode) as job:
            job.start(3, job.kills(10, 0))
            assert job.wait() == [-9]
            job.assert_right(2)
            assert re.fullmatch(
                r"costep: rank 0 \(process \d+ on \S+\) has died; training "
                r"goes on with 2 ranks at step 8, and repeats 2 steps\n",
                job.log,
            )


def a_newcomer_repeats_nothing():
    with new_job() as job:
        job.start(2, job.pauses(5))
        job.wait_for("paused")
        job.start(1, lambda *_: job.once("go"))
        assert job.wait() == []
        job.assert_right(3)
        assert re.search("has joined.* 3 ranks .*repeats 0 steps", job.log)


def a_frozen_rank_is_left_out_and_comes_back():
    def before(index, group):
        if index == 6 and group.rank() == 1 and job.once("frozen"):
            os.kill(os.getpid(), signal.SIGSTOP)
        if "is back" in job.log:
            job.once("go")
        job.pauses(7)(index, group)

    with new_job() as job:
        job.start(3, before)
        job.wait_for("paused")
        for pid in job.pids:
            os.kill(pid, signal.SIGCONT)
        assert job.wait() == []
        job.assert_right(3)
        assert re.search("rank 1 .* does not answer.*\n.* is back", job.log)


def a_long_step_is_no_silence():
    with new_job(silence=0.5) as job:
        job.start(2, lambda i, group: time.sleep(2 * (i == group.rank() == 0)))
        assert job.wait() == []
        assert job.log == ""


def a_long_step_outlasts_two_deaths():
    def before(index, group):
        if index == 10 and group.size() == 5:
            job.kills(10, 0)(index, group)
            if group.rank() == 1:
                time.sleep(3)
            elif group.rank() == 3:
                time.sleep(1)
                os.kill(os.getpid(), signal.SIGKILL)

    with new_job(silence=0.5) as job:
        job.start(5, before)
        assert job.wait() == [-9, -9]
        job.assert_right(3)
        assert "3 ranks at step 8" in job.log
        assert "does not answer" not in job.log


def other_arguments_are_refused():
    with new_job() as job:
        job.start(2, job.pauses(5))
        job.wait_for("paused")
        job.start(1, steps=STEPS - 5)
        job.wait(lambda: processes.status(job.pids[2]))
        job.once("go")
        assert job.wait() == [1]
        job.assert_right(2)
        assert "has steps=30, min_ranks=1" in job.log


def mistakes_are_reported_at_once():
    with new_job() as job:
        (job.folder / "file").touch()
        job.options["directory"] = job.folder / "file/saved"
        job.start(1, lambda *_: job.once("stepped"))
        assert job.wait() == [1]
        assert "CheckpointError" in job.log
        assert job.once("stepped")
    with new_job(patience=float("inf")) as job:
        job.options["directory"] = job.folder / "saved"
        job.start(1, steps=3e1)
        job.wait()
        job.assert_right(1)
        job.store += "-again"
        job.start(1, steps=8)
        assert job.wait() == [1]
        assert "steps is 8, but the checkpoint has taken 30" in job.log
    with new_job() as job:
        state = {}
        job.start(
            1,
            lambda *_: state.update(best=1),
            lambda _: state.update(elastic_job.build(job.mode)) or state,
        )
        assert job.wait() == [1]
        assert "step has added 'best'" in job.log


def a_second_death_during_recovery():
    def build(group):
        if group.size() == 3 and group.rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return elastic_job.build("zero")

    with new_job("zero") as job:
        job.start(4, job.kills(10, 1), build)
        assert job.wait() == [-9, -9]
        job.assert_right(2)
        assert "2 ranks at step 8" in job.log


def the_disk_serves_when_both_holders_die():
    with new_job(save_every=0) as job:
        job.options["directory"] = job.folder / "saved"
        job.start(3, job.kills(10, 0, 1))
        assert job.wait() == [-9, -9]
        job.assert_right(1)
        assert "step 8, from the checkpoint" in job.log
    with new_job() as job:
        job.start(3, job.kills(10, 0, 1))
        job.wait()
        job.assert_right(1)
        assert "no snapshot has survived, and repeats 10 steps" in job.log


def too_few_ranks_save_and_raise():
    with new_job(min_ranks=3, patience=2) as job:
        job.options["directory"] = job.folder / "saved"
        job.start(3, job.kills(10, 2))
        assert job.wait() == [-9, 1, 1]
        assert job.log.count("only 2; the state is saved") == 2
        job.store += "-again"
        job.start(4)
        job.wait()
        job.assert_right(4)
        assert "4 ranks at step 8, from the checkpoint" in job.log


def an_exception_ends_the_job():
    def before(index, group):
        if index == 5 and group.rank() == 1:
            raise KeyError("mine")

    with new_job() as job:
        job.start(3, before)
        assert job.wait() == [1, 1, 1]
        assert job.log.count("\nKeyError: 'mine'") == 1
        assert job.log.count("has ended: on rank 1: KeyError: 'mine'") == 2
        assert "goes on" not in job.log


def calls_that_never_agree_are_not_retried_for_ever():
    def before(index, group):
        if index == 5:
            dist.all_reduce(torch.ones(1 + group.rank()))

    with new_job() as job:
        job.start(2, before)
        assert job.wait() == [1, 1]
        assert "the ranks disagree" in job.log
        assert 2 <= job.log.count("goes on") <= 4


def another_model_is_refused():
    with new_job() as job:
        job.start(2, job.pauses(5))
        job.wait_for("paused")
        job.start(1, build=lambda _: elastic_job.build("sharded", width=41))
        job.start(1, job.pauses(5))
        job.wait(lambda: "3 ranks" in job.log and processes.status(job.pids[2]))
        job.once("go")
        assert job.wait() == [1]
        job.assert_right(3)
        assert re.search("UsageError: .*refused this rank.*models", job.log)


def an_interrupted_rank_leaves_alone():
    def before(index, group):
        if index == 5 and group.rank() == 2:
            raise KeyboardInterrupt

    with new_job() as job:
        job.start(3, before)
        assert job.wait() == [1]
        job.assert_right(2)
        assert "has left" in job.log


def a_stopped_job_saves_its_snapshot():
    for sent, ending in ((signal.SIGTERM, -15), (signal.SIGINT, 1)):

        def before(index, group, sent=sent):
            if index == 10 and group.rank() == 0:
                pids = {int(file.name[3:]) for file in job.folder.glob("pid*")}
                for pid in (*pids - {os.getpid()}, os.getpid()):
                    os.kill(pid, sent)
            job.once(f"pid{os.getpid()}")

        with new_job(min_ranks=3) as job:
            job.options["directory"] = job.folder / "saved"
            job.start(3, before)
            assert job.wait() == [ending] * 3
            assert "the job saves step 8" in job.log
            job.store += "-again"
            job.start(3)
            job.wait()
            job.assert_right(3)
            assert "3 ranks at step 8, from the checkpoint" in job.log


def weights_that_have_diverged_never_replace_the_checkpoint():
    def build(_group):
        state.update(elastic_job.build("plain"), mask=torch.nn.Linear(1, 1))
        torch.nn.init.constant_(state["mask"].bias, -torch.inf)
        return state

    def before(index, _group):
        if index == 6:
            state["model"].module[0].weight.data[3, 1] = torch.nan
        if index == stop_at:
            sys.exit("the loss is NaN")

    for stop_at, save_every, kept in ((9, 600, 0), (None, 0, 4)):  # noqa: B007
        with new_job("plain", save_every=save_every) as job:
            state = {}
            saved = job.options["directory"] = job.folder / "saved"
            job.start(2, before, build)
            assert job.wait() == []
            assert costep.checkpoint.read(saved)["elastic_step"] == kept
            assert "step 8 is not saved" in job.log


def a_stopped_rank_leaves_the_others_training():
    def before(index, group):
        if index == 9 and group.rank() == 1 and job.once("stopped"):
            os.kill(os.getpid(), signal.SIGTERM)

    with new_job() as job:
        job.options["directory"] = job.folder / "saved"
        job.start(3, before)
        assert job.wait() == [-15]
        job.assert_right(2)
        assert re.search("saves step 8.*\n.* 2 ranks at step 8", job.log)


def an_error_while_stopping_does_not_lose_the_save():
    def build(_group):
        if (job.folder / "stopped").exists() and job.once("raised"):
            raise RuntimeError("DataLoader worker is killed by signal")
        return elastic_job.build(job.mode)

    def before(index, _group):
        if index == 9 and job.once("stopped"):
            os.kill(os.getpid(), signal.SIGTERM)

    with new_job() as job:
        saved = job.options["directory"] = job.folder / "saved"
        job.start(1, before, build)
        assert job.wait() == [-15]
        assert costep.checkpoint.read(saved)["elastic_step"] == 8
        assert not job.once("raised")


def ranks_that_wait_for_more_save_when_stopped():
    with new_job(min_ranks=3) as job:
        saved = job.options["directory"] = job.folder / "saved"
        job.start(3, job.kills(10, 2))
        job.wait(lambda: any(map(processes.status, job.pids)))
        for pid in job.pids:
            if not processes.status(pid):
                os.kill(pid, signal.SIGTERM)
        assert job.wait() == [-15, -15, -9]
        assert costep.checkpoint.read(saved)["elastic_step"] == 8


def a_recovery_changes_no_random_number():
    def draws(kill_at):
        def build(group):
            state = elastic_job.build("plain")
            torch.manual_seed(group.rank())
            return state

        def before(index, group):
            job.kills(kill_at, 1)(index, group)
            job.once(f"drew {index} {group.rank()} {torch.rand(1).item()}")

        with new_job("plain") as job:
            job.start(2, before, build)
            job.wait()
            return {file.name for file in job.folder.glob("drew*")}

    calm, disturbed = draws(None), draws(10)
    assert len({name.split()[-1] for name in calm}) == 2 * STEPS
    assert len(disturbed) == STEPS + 10 and disturbed < calm


def a_lost_store_ends_the_job():
    port = free_port()

    def serve():
        store = dist.TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False
        )
        time.sleep(store.port)

    with new_job(patience=5) as job:
        job.store = f"127.0.0.1:{port}"
        with processes.forked(serve):
            job.start(2, job.pauses(3))
            job.wait_for("paused")
        assert job.wait() == [1, 1]
        assert job.log.count("CommError: the rendezvous store") == 2


def a_state_that_cannot_be_resized_is_refused_at_once():
    def build(group, policy):
        generator = torch.Generator().manual_seed(group.rank())
        own = PerRank(generator, policy) if policy else generator
        return elastic_job.build("plain") | {"generator": own}

    with new_job("plain") as job:
        job.start(2, build=lambda group: build(group, None))
        assert job.wait() == [1, 1]
        assert "could not follow a change of ranks: 'generator'" in job.log
    with new_job("plain") as job:
        job.start(2, job.kills(6, 0), lambda group: build(group, "keep"))
        job.wait()
        job.assert_right(1)


def one_module_can_be_wrapped_again():
    net = elastic_job.network()

    def build(_group):
        model = costep.DistributedDataParallel(net)
        optimizer = costep.optim.AdamW(model.parameters(), lr=0.01)
        model.fuse_optimizer(optimizer)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    with new_job("fused") as job:
        job.start(3, job.kills(10, 1), build)
        assert job.wait() == [-9]
        job.assert_right(2)
    with new_job("fused") as job:
        job.start(3, job.kills(10, 0, 1), build)
        assert job.wait() == [-9, -9, 1]
        assert "weights that have been trained" in job.log


SCENARIOS = [
    each
    for name, each in list(globals().items())
    if name.count("_") >= 3 and not name.startswith("_")
]

if __name__ == "__main__":
    processes.prepare_to_fork()
    costep.optim.SGD([torch.zeros(1)]).step()
    for scenario in SCENARIOS:
        if scenario.__name__ in sys.argv or not sys.argv[1:]:
            scenario()
            print("passed", scenario.__name__, flush=True)

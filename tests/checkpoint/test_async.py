"""Saves that are written while training goes on."""

import concurrent.futures
import sys
import textwrap
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist

from costep import UsageError, checkpoint, spawn
from costep.checkpoint import CheckpointError
from tests.checkpoint.support import (
    Trainer,
    assert_close,
    assert_identical,
    file_size_limit,
    listing,
    on_ranks,
)
from tests.support import run

LARGE = 8_000_000  # elements that take a while to write


@pytest.mark.parametrize("placement", Trainer.PLACEMENTS)
def test_it_holds_the_state_of_the_call(tmp_path, placement):
    def work(_):
        trainer = Trainer(placement).train(2)
        futures = []
        for name in "ab":
            futures.append(
                checkpoint.async_save(trainer.state, tmp_path / name)
            )
            trainer.train(1)
        expected = trainer.train(2).weights()
        assert futures[0].result() is None
        for name, steps in ("a", 4), ("b", 3):
            resumed = Trainer(placement, seed=1).load(tmp_path / name)
            assert_identical(resumed.train(steps).weights(), expected)

    on_ranks(3, work)


@pytest.mark.parametrize("lookers", [[], [1], [0, 1, 2]])
def test_a_fused_state_is_saved_whoever_has_looked_at_it(tmp_path, lookers):
    def work(rank):
        trainer = Trainer("fused").train(2)
        if rank in lookers:
            assert trainer.optimizer.state
        checkpoint.async_save(trainer.state, tmp_path / "all").result()
        if rank == 2:
            checkpoint.save(trainer.state, tmp_path / "one", no_dist=True)
        return trainer.train(2).weights()

    expected = on_ranks(3, work)[0]
    for name in ("all", "one"):
        resumed = Trainer("torch", seed=1).load(tmp_path / name)
        assert_close(resumed.train(2).weights(), expected)


@pytest.mark.usefixtures("device")
def test_any_tensor_is_copied(tmp_path):
    for length in (LARGE, 5, 5):
        flat = torch.arange(length, dtype=torch.int32)
        state = {
            "flat": flat,
            "tied": flat,
            "strided": torch.arange(24.0).view(4, 6).t()[1::2],
            "flags": torch.arange(3) > length % 2,
            "empty": torch.zeros(0, 2),
            "list": [length],
        }
        checkpoint.save(state, tmp_path / "expected")
        with torch.inference_mode(length == 5):
            saving = checkpoint.async_save(state, tmp_path / "actual")
        for name in ("flat", "strided", "flags"):
            state[name].zero_()
        state["list"].clear()
        assert concurrent.futures.wait([saving], 60).done == {saving}
        assert_identical(
            *(checkpoint.read(tmp_path / x) for x in ("actual", "expected"))
        )


def test_later_calls_wait_for_it(tmp_path):
    state = {"weight": torch.zeros(LARGE)}
    for step, save in enumerate([checkpoint.async_save, checkpoint.save] * 2):
        checkpoint.async_save(state, tmp_path)
        save({"step": step}, tmp_path)
        assert checkpoint.read(tmp_path) == {"step": step}
    checkpoint.async_save(state, tmp_path / "new")
    assert checkpoint.exists(tmp_path / "new")


def test_a_state_that_cannot_be_saved_is_refused_at_once(tmp_path):
    with pytest.raises(UsageError, match="range"):
        checkpoint.async_save({"odd": range(2)}, tmp_path)
    checkpoint.async_save({"step": 1}, tmp_path).result()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("seen_by", ["the future", "the next save"])
def test_an_error_is_raised_once_on_every_rank(tmp_path, size, seen_by):
    def work(rank):
        checkpoint.async_save({"step": 0}, tmp_path).result()
        before = listing(tmp_path)
        with file_size_limit(100_000) if rank == 0 else nullcontext():
            saving = checkpoint.async_save({"a": torch.ones(50_000)}, tmp_path)
            concurrent.futures.wait([saving])
        with pytest.raises(CheckpointError, match="File too large"):
            if seen_by == "the future":
                saving.result()
            else:
                checkpoint.save({"step": 1}, tmp_path)
        assert listing(tmp_path) == before
        dist.barrier()
        checkpoint.async_save({"step": 2}, tmp_path).result()

    on_ranks(size, work)
    assert checkpoint.read(tmp_path) == {"step": 2}


def save_and_crash(directory, _):
    checkpoint.async_save({"weight": torch.arange(LARGE)}, directory)
    raise ValueError("crashed")


@pytest.mark.parametrize("threads", [False, True])
def test_spawn_waits_for_it_when_a_rank_raises(tmp_path, threads):
    with pytest.raises(ValueError, match="crashed"):
        spawn(partial(save_and_crash, tmp_path), 2, threads)
    assert_identical(checkpoint.read(tmp_path), {"weight": torch.arange(LARGE)})


def program(tmp_path, ending):
    start = f"""
        import os, sys, torch
        from costep import checkpoint
        weight = torch.arange({LARGE})
        checkpoint.async_save({{"weight": weight}}, sys.argv[1])
        weight.zero_()
    """
    return run(sys.executable, "-c", textwrap.dedent(start) + ending, tmp_path)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("if os.fork() == 0: checkpoint.async_save({}, sys.argv[1] + '/b')", 0),
    ],
)
def test_the_exit_waits_for_it(tmp_path, ending, status):
    assert program(tmp_path, ending).returncode == status
    assert_identical(checkpoint.read(tmp_path), {"weight": torch.arange(LARGE)})


def test_an_error_that_nobody_has_seen_is_printed(tmp_path):
    (tmp_path / "file").touch()
    assert "async_save has failed" in program(tmp_path / "file", "").stderr

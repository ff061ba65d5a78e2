"""Values that differ between the ranks."""

import json
import math
import random

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

from costep import CommError, checkpoint
from costep.checkpoint import CheckpointError, PerRank
from tests.checkpoint.support import (
    MANIFEST,
    Trainer,
    assert_close,
    assert_identical,
    on_ranks,
)


def own_values(rank):
    return {"number": float(rank), "tensor": torch.full((2,), rank + 1.0)}


def test_a_save_by_one_rank_says_that_all_must_call_it(tmp_path):
    def work(rank):
        with pytest.raises(CommError) as caught:
            dist.barrier() if rank else checkpoint.save({"step": 1}, tmp_path)
        return str(caught.value)

    assert "every rank of the group must call" in on_ranks(2, work)[0]
    assert not checkpoint.exists(tmp_path)


def test_each_rank_gets_its_own_values_back(tmp_path):
    def work(rank):
        torch.manual_seed(rank)
        norm = nn.BatchNorm1d(2)
        norm(torch.rand(4, 2))
        own = own_values(rank) | {"seen": list(range(rank)), "same": "text"}
        generator = torch.random.default_generator
        checkpoint.save({"own": own, "norm": norm, "rng": generator}, tmp_path)
        draw = torch.rand(3)
        state = {"own": None, "norm": nn.BatchNorm1d(2), "rng": generator}
        checkpoint.load(state, tmp_path)
        assert repr(state["own"]) == repr(own)
        assert_identical(state["norm"].state_dict(), norm.state_dict())
        assert_identical(torch.rand(3), draw)
        return norm.state_dict()

    expected = on_ranks(3, work)[0]
    norm = nn.BatchNorm1d(2)
    checkpoint.load({"norm": norm}, tmp_path)
    assert_identical(norm.state_dict(), expected)
    assert checkpoint.read(tmp_path, ["own"], rank=2)["own"]["number"] == 2
    with pytest.raises(CheckpointError, match=r"'own.number' differs.*PerRank"):
        checkpoint.load({"own": None}, tmp_path)


@pytest.mark.parametrize("declared_at_save", [False, True])
@pytest.mark.parametrize(
    ("policy", "like_rank"), [("mean", 1), ("first", 0), ("keep", 7)]
)
def test_a_policy_decides_on_another_number_of_ranks(
    tmp_path, declared_at_save, policy, like_rank
):
    def save(rank):
        own = own_values(rank)
        entry = PerRank(own, policy) if declared_at_save else own
        checkpoint.save({"own": entry}, tmp_path)

    def load(_):
        own = own_values(7)
        entry = own if declared_at_save else PerRank(own, policy)
        checkpoint.load({"own": entry}, tmp_path)
        assert_identical(own, own_values(like_rank))

    on_ranks(3, save)
    on_ranks(2, load)


def test_one_ranks_generator_is_not_handed_to_many(tmp_path):
    checkpoint.save({"rng": PerRank(torch.Generator(), "keep")}, tmp_path)

    def work(rank):
        generator = torch.Generator().manual_seed(rank)
        checkpoint.load({"rng": generator}, tmp_path)
        return generator.initial_seed()

    assert on_ranks(2, work) == [0, 1]


@pytest.mark.parametrize(
    "make",
    [
        torch.Generator,
        random.Random,
        numpy.random.RandomState,
        numpy.random.default_rng,
        lambda: random,
        lambda: numpy.random,
    ],
)
def test_one_ranks_generator_needs_a_policy_on_several(tmp_path, make):
    checkpoint.save({"data": [make()]}, tmp_path)
    checkpoint.load({"data": [make()]}, tmp_path)

    def work(_):
        with pytest.raises(
            CheckpointError, match=r"'data.0' is a gen.*PerRank"
        ):
            checkpoint.load({"data": [make()]}, tmp_path)

    on_ranks(3, work)


@pytest.mark.parametrize("declared", ["at the save", "at the load", "above"])
def test_a_generator_can_be_declared_alike(tmp_path, declared):
    saved = torch.Generator().manual_seed(7)
    entry = {
        "at the save": [PerRank(saved, "first")],
        "at the load": [saved],
        "above": PerRank([saved], "first"),
    }
    checkpoint.save({"data": entry[declared]}, tmp_path)

    def work(rank):
        own = torch.Generator().manual_seed(rank)
        entry = PerRank([own], "first") if declared == "at the load" else [own]
        checkpoint.load({"data": entry}, tmp_path)
        return own.initial_seed()

    assert on_ranks(3, work) == [7, 7, 7]
    assert_identical(checkpoint.read(tmp_path), {"data": [saved.get_state()]})


class Counter:
    """Has a value that is alike on all ranks, and one that is not."""

    def __init__(self, steps, own):
        self.steps, self.own = steps, own

    def state_dict(self):
        return {"steps": self.steps, "own": PerRank(self.own, "keep")}

    def load_state_dict(self, saved):
        self.steps, self.own = saved.get("steps", 0), saved.get("own", 0)


class Wrapper:
    """Stands for an optimizer whose replicas differ between averagings."""

    def __init__(self, optimizer, counter):
        self.optimizer, self.counter = optimizer, counter

    def _checkpoint_entries(self):
        return {"": PerRank(self.optimizer, "mean"), "counter": self.counter}


def wrapped(seed, counter):
    trainer = Trainer("local", seed)
    trainer.state["optimizer"] = Wrapper(trainer.optimizer, counter)
    return trainer


def test_replicas_are_kept_apart_or_averaged(tmp_path):
    def save(rank):
        trainer = wrapped(rank, Counter(5, rank)).train(2).save(tmp_path)
        counter = Counter(0, None)
        assert_identical(
            wrapped(9, counter).load(tmp_path).weights(), trainer.weights()
        )
        assert (counter.steps, counter.own) == (5, rank)
        return trainer.net.gain.detach(), trainer.optimizer.state[
            trainer.net.gain
        ]

    gains, states = zip(*on_ranks(3, save), strict=True)
    moment = sum(state["exp_avg"] for state in states) / 3

    def resize(rank):
        counter = Counter(0, "own")
        trainer = wrapped(9, counter).load(tmp_path)
        assert (counter.steps, counter.own) == (5, "own")
        assert_close(trainer.net.gain.detach(), sum(gains) / 3)
        assert_close(
            trainer.optimizer.state[trainer.net.gain]["exp_avg"], moment
        )

    def fuse(_):  # on as many ranks, which must now be alike
        trainer = Trainer("fused").load(tmp_path)
        trainer.optimizer.consolidate_state_dict()
        assert_close(trainer.net.gain.detach(), sum(gains) / 3)
        assert_close(
            trainer.optimizer.state[trainer.net.gain]["exp_avg"], moment
        )

    on_ranks(2, resize)
    on_ranks(3, fuse)
    exported = checkpoint.read(tmp_path, ["model"])
    assert_close(exported["model"]["gain"], sum(gains) / 3)


def test_a_wrapper_starts_afresh_from_a_plain_optimizer(tmp_path):
    plain = Trainer("torch").train(2).save(tmp_path)
    counter = Counter(5, 5)
    resumed = wrapped(1, counter).load(tmp_path)
    assert (counter.steps, counter.own) == (0, 0)
    assert_close(resumed.train(2).weights(), plain.train(2).weights())


def test_ranks_may_have_different_entries(tmp_path):
    on_ranks(
        2, lambda r: checkpoint.save({f"stage{r}": own_values(r)}, tmp_path)
    )
    expected = {"stage0": own_values(0), "stage1": own_values(1)}
    assert_identical(checkpoint.read(tmp_path), expected)


def save_by_rank(directory, values, policy=None):
    def save(rank):
        entry = PerRank(values[rank], policy) if policy else values[rank]
        checkpoint.save({"value": entry}, directory)

    on_ranks(len(values), save)


@pytest.mark.parametrize(
    "values",
    [
        ([1, 2], [3, 4]),
        ((1, 2), (3, 4, 5)),
        ({"a": 1, "b": 2}, {"a": 3, "b": 2}),
        ({1, 2}, {2, 3}),
        ({1: "a"}, {2: "a"}),
        ({1: "a", 2: "b"}, {1: "a", 2: "c"}),
        (b"a", b"b"),
        (2**70, 2**71),
        (math.inf, -math.inf),
    ],
    ids=repr,
)
def test_read_gives_one_ranks_value_or_refuses(tmp_path, values):
    save_by_rank(tmp_path, values)
    for rank, value in enumerate(values):
        assert checkpoint.read(tmp_path, rank=rank) == {"value": value}
    with pytest.raises(CheckpointError, match="differs between the 2 ranks"):
        checkpoint.read(tmp_path)
    for rank in (-1, 2):
        with pytest.raises(CheckpointError, match=f"no rank {rank}"):
            checkpoint.read(tmp_path, rank=rank)
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    node = manifest["content"]["state"]["value"]
    if not isinstance(values[0], list | dict):
        assert node.keys() == {"$ranks"}  # and not the payload of a tag


@pytest.mark.parametrize(
    "values", [({0, 8}, {8, 0}), ({1: "a", 2: "b"}, {2: "b", 1: "a"})]
)
def test_the_order_of_a_set_or_dict_is_no_difference(tmp_path, values):
    assert list(values[0]) != list(values[1])
    save_by_rank(tmp_path, values)
    state = {"value": None}
    checkpoint.load(state, tmp_path)
    assert state["value"] == values[0]


@pytest.mark.parametrize(
    ("values", "mean"),
    [
        (({1: 1.0, 2: 10.0}, {2: 20.0, 1: 2.0}), {1: 1.5, 2: 15.0}),
        (({1: 1.0, 2: 10.0}, {2: 20.0, 3: 2.0}), {1: 1.0, 2: 15.0, 3: 2.0}),
        (({0.5: 1}, {1.5: 1}), {0.5: 1, 1.5: 1}),
        (({0.5}, {1.5}), {0.5}),
        ((0, 4.0), 2.0),
        ((4.0, 0), 2.0),
        ((1, 4), 1),
        ((1.0, math.nan), math.nan),
        ((math.inf, 1.0), math.inf),
        ((math.inf, -math.inf), math.nan),
    ],
    ids=repr,
)
def test_the_mean_of_plain_data(tmp_path, values, mean):
    save_by_rank(tmp_path, values, "mean")
    assert repr(checkpoint.read(tmp_path)["value"]) == repr(mean)


def test_a_policy_holds_inside_a_dict_of_numbered_items(tmp_path):
    counters = [Counter({5: PerRank(x, "mean"), 6: 0}, 0) for x in (1.0, 2.0)]
    save_by_rank(tmp_path, counters)
    assert checkpoint.read(tmp_path)["value"]["steps"] == {5: 1.5, 6: 0}


@pytest.mark.parametrize("declared_at_save", [False, True])
def test_refuse_holds_for_equal_values(tmp_path, declared_at_save):
    save_by_rank(tmp_path, [7], "refuse" if declared_at_save else None)

    def load(_):
        entry = 0 if declared_at_save else PerRank(0, "refuse")
        with pytest.raises(CheckpointError, match="gone from 1 to 2"):
            checkpoint.load({"value": entry}, tmp_path)
        entry = PerRank(0, "first")
        checkpoint.load({"value": entry}, tmp_path)
        return entry.value

    assert on_ranks(2, load) == [7, 7]
    assert checkpoint.read(tmp_path) == {"value": 7}


@pytest.mark.parametrize("placement", ["fused", "zero_by_tensor"])
def test_a_sharded_optimizer_can_refuse_a_resize(tmp_path, placement):
    def work(_):
        trainer = Trainer(placement).train(2)
        trainer.state["optimizer"] = PerRank(trainer.optimizer, "refuse")
        resumed = Trainer(placement, 1)
        trainer.save(tmp_path)
        resumed.load(tmp_path)
        assert_identical(resumed.train(2).weights(), trainer.train(2).weights())

    on_ranks(2, work)
    with pytest.raises(CheckpointError, match="gone from 2 to 1"):
        Trainer("torch").load(tmp_path)

"""costep.checkpoint on runs whose ranks differ."""

import copy

import pytest
import torch
from torch.distributed.algorithms.model_averaging import averagers

import costep
from costep.averaging import (
    DiLoCoAverager,
    HierarchicalModelAverager,
    PeriodicModelAverager,
    post_local_sgd,
)
from tests.averaging.support import (
    alike,
    assert_identical,
    assert_same,
    make_model,
    on_ranks,
    steps_alike,
    train,
    weights,
)


def streaming():
    """Steps 4, 6, 8, ... each start an exchange, applied three steps later."""
    return DiLoCoAverager(4, 2, fragments=2, delay=3, compression="int8")


def start(averager, library=costep.optim, seed=0):
    ddp = costep.DistributedDataParallel(make_model(seed=seed, norm=True))
    inner = library.AdamW(ddp.parameters(), lr=0.02)
    optimizer = post_local_sgd(
        ddp, inner, averager, post_local_gradient_allreduce=False
    )
    return {"model": ddp, "optimizer": optimizer}


@pytest.mark.parametrize("stop", [1, 9])
@pytest.mark.parametrize(
    ("make", "library"),
    [
        (lambda: PeriodicModelAverager(4, 2), costep.optim),
        (lambda: HierarchicalModelAverager({3: 2, 6: 4}, 2), torch.optim),
        (lambda: DiLoCoAverager(4, 2), torch.optim),
        (streaming, costep.optim),
        (lambda: DiLoCoAverager(3, 2, compression="sparse"), costep.optim),
    ],
)
def test_the_same_ranks_resume_exactly(tmp_path, make, library, stop):
    def work(rank):
        run, resumed = start(make(), library), start(make(), library, seed=1)
        train(*run.values(), range(stop))
        costep.checkpoint.save(run, tmp_path / "saved")
        expected = train(*run.values(), range(stop, 16))
        costep.checkpoint.load(resumed, tmp_path / "saved")
        assert_identical(train(*resumed.values(), range(stop, 16)), expected)
        assert_identical(*(r["model"].state_dict() for r in (run, resumed)))

    on_ranks(4, work)


def test_the_step_of_pytorchs_averager_is_saved(tmp_path):
    def work(rank):
        def new_optimizer():
            return costep.optim.PostLocalSGDOptimizer(
                torch.optim.SGD(model.parameters(), lr=0.1),
                averagers.PeriodicModelAverager(4),
            )

        model = make_model()
        old, new = new_optimizer(), new_optimizer()
        train(model, old, range(3))
        costep.checkpoint.save({"optimizer": old}, tmp_path / "saved")
        costep.checkpoint.load({"optimizer": new}, tmp_path / "saved")
        return new.averager.step

    assert on_ranks(2, work) == [3, 3]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_other_ranks_resume_from_the_mean(tmp_path, size):
    def summary(run):
        ddp, optimizer = run.values()
        tracks = optimizer.averager.state_dict()["parameters"]
        own = {
            "weights": weights(ddp),
            "moment": optimizer.state[ddp.module[0].weight]["exp_avg"],
            "residual": tracks[0].pop("residual"),
        }
        return copy.deepcopy(
            (own, {**tracks[0], "buffer": ddp.module[2].running_var})
        )

    def before(rank):
        run = start(streaming())
        train(*run.values(), range(9))
        costep.checkpoint.save(run, tmp_path / "saved")
        return summary(run)

    def after(rank):
        run = start(streaming(), seed=1)
        costep.checkpoint.load(run, tmp_path / "saved")
        own, as_rank_0 = summary(run)
        assert_same(own, {k: sum(o[k] for o, _ in saved) / 3 for k in own})
        assert_identical(as_rank_0, saved[0][1])
        train(*run.values(), range(9, 16))
        assert run["optimizer"].averager.step == 16
        return summary(run)[1]["global"]

    saved = on_ranks(3, before)
    assert saved[0][1]["change"] is not None
    assert alike(on_ranks(size, after))


def test_a_run_moves_between_synchronous_and_local(tmp_path):
    def work(rank):
        ddp = costep.DistributedDataParallel(make_model(norm=True))
        optimizer = costep.optim.AdamW(ddp.parameters(), lr=0.02)
        plain = {"model": ddp, "optimizer": optimizer}
        train(ddp, optimizer, range(3))
        costep.checkpoint.save(plain, tmp_path / "plain")

        local = start(DiLoCoAverager(3), seed=1)
        costep.checkpoint.load(local, tmp_path / "plain")
        assert_identical(weights(local["model"]), weights(ddp))
        history = train(*local.values(), range(3, 9))
        costep.checkpoint.save(local, tmp_path / "local")

        costep.checkpoint.load(plain, tmp_path / "local")
        local["optimizer"].synchronize()
        assert_same(weights(ddp), weights(local["model"]))
        return history

    assert steps_alike(on_ranks(2, work)) == [0, 3]

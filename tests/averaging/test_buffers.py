"""Which buffers are averaged, and which must stay as they are."""

import pytest
import torch
from torch import nn

import costep
from costep.averaging import (
    DiLoCoAverager,
    ModelAverager,
    PeriodicModelAverager,
    average_parameters,
    post_local_sgd,
)
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import assert_identical, on_ranks


def constants():
    return {
        "mask": torch.tensor([torch.finfo().min, -torch.inf, 0]),
        "table": torch.arange(1000.0) / 7,
        "expanded": torch.ones(1).expand(4),
        "scalar": torch.tensor(0.1),
        "empty": torch.ones(0),
    }


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("kind", [PeriodicModelAverager, DiLoCoAverager])
def test_constants_are_untouched(kind):
    def work(rank):
        model = nn.Linear(1, 1)
        for name, tensor in constants().items():
            model.register_buffer(name, tensor)
        model.register_buffer("late", torch.zeros(1000))
        model.late[-1:].fill_(3 * (rank == 2))
        inner = costep.optim.SGD(model.parameters())
        PostLocalSGDOptimizer(inner, kind(1), buffers=model).step()
        assert_identical(
            {n: getattr(model, n) for n in constants()}, constants()
        )
        return model.late[-1].item()

    assert on_ranks(3, work) == [1, 1, 1]


def test_a_sparse_constant_is_untouched_and_an_expanded_variable_is_named():
    def work(rank):
        params = [torch.ones(1, requires_grad=True)]
        dense = torch.eye(3) * torch.finfo().max
        graph = dense.to_sparse()
        average_parameters(params, extras={"graph": graph})
        assert_identical(graph.to_dense(), dense)
        wide = torch.tensor([float(rank)]).expand(4)
        with pytest.raises(costep.UsageError, match="wide differs"):
            average_parameters(params, extras={"wide": wide})

    on_ranks(2, work)


def test_buffers_that_ddp_ignores_stay_with_their_rank(wrap):
    def work(rank):
        model = nn.Linear(1, 1)
        model.register_buffer("own", torch.tensor(float(rank)))
        model.register_buffer("shared", torch.tensor(0.0))
        model._ddp_params_and_buffers_to_ignore = ["own"]
        ddp = wrap(model)
        model.shared.fill_(rank)
        inner = costep.optim.SGD(ddp.parameters())
        post_local_sgd(ddp, inner, PeriodicModelAverager(2)).step()
        PostLocalSGDOptimizer(
            inner, PeriodicModelAverager(2), buffers=ddp
        ).step()
        return model.own.item(), model.shared.item()

    assert on_ranks(2, work) == [(0, 0.5), (1, 0.5)]


def test_an_averager_without_extras_is_told_the_remedy(wrap):
    class Idle(ModelAverager):
        def average_parameters(self, params):
            self.step += 1

    def work(rank):
        ddp = wrap(nn.BatchNorm1d(2))
        inner = costep.optim.SGD(ddp.parameters())
        with pytest.raises(costep.UsageError, match="average_buffers=False"):
            post_local_sgd(ddp, inner, Idle())
        post_local_sgd(ddp, inner, Idle(), average_buffers=False)

    on_ranks(1, work)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_constant_elements_of_a_buffer_are_untouched(dtype):
    limits = torch.finfo(dtype)
    same = [limits.min, limits.max, -torch.inf, *(k / 7 for k in range(99))]

    def work(rank):
        model = nn.Linear(1, 1)
        mask = torch.tensor([*same, 3 * rank**2], dtype=dtype)
        model.register_buffer("mask", mask)
        inner = costep.optim.SGD(model.parameters())
        averager = PeriodicModelAverager(1)
        PostLocalSGDOptimizer(inner, averager, buffers=model).step()
        assert_identical(model.mask, torch.tensor([*same, 5], dtype=dtype))

    on_ranks(3, work)

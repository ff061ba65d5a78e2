"""SyncBatchNorm against PyTorch's batch normalisation of the whole batch."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import costep


@pytest.mark.parametrize("rows", [(3, 3, 3), (5, 0, 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}],
)
def test_it_equals_one_process(rows, options):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4, **options))
    whole.double()
    inputs = torch.randn(2, sum(rows), 2, 4, 3, dtype=torch.double) + 50

    def run(model, pick):
        for x in inputs:
            model(pick(x)).sin().sum().backward()
        grads = [param.grad for param in model.parameters()]
        return grads, model.state_dict(), model.eval()(inputs[0])

    def work(rank):
        model = copy.deepcopy(whole)
        model = costep.SyncBatchNorm.convert_sync_batchnorm(model)
        grads, *rest = run(model, lambda x: x.split(rows)[rank])
        for grad in grads:
            torch.distributed.all_reduce(grad)
        return grads, *rest

    results = costep.spawn(work, 3, threads=True)
    expected = run(whole, lambda x: x)
    for result in results:
        assert_close(result, expected)


def test_half_precision_and_bad_input():
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))

    def work(rank):
        norm = costep.SyncBatchNorm(3)
        with pytest.raises(costep.UsageError, match="has 3 channels"):
            norm(torch.ones(2, 4))
        with pytest.raises(costep.UsageError, match="more than one value"):
            norm(torch.ones(rank, 3))
        assert norm.num_batches_tracked == 0
        return norm(x.bfloat16().chunk(2)[rank])

    actual = torch.cat(costep.spawn(work, 2, threads=True))
    assert_close(actual, nn.BatchNorm1d(3)(x.bfloat16()))

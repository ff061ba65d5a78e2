"""Gradients that are averaged where they lie, against one process."""

import copy

import torch
from torch import nn

import costep
from tests.parallel.support import loss_of, on_threads


class Large(nn.Module):
    """Each weight is above 128 KiB, and one is transposed."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(130, 131).double()
        self.mix = nn.Parameter(torch.randn(131, 131).double().t() / 9)
        self.spare = nn.Linear(131, 131).double()

    def forward(self, x, use_spare):
        x = self.first(x).tanh() @ self.mix
        return self.spare(x) if use_spare else x


@on_threads(3)
def test_unused_accumulated_and_oddly_laid_out(rank):
    torch.set_num_threads(1)
    expected = Large()
    model = costep.DistributedDataParallel(copy.deepcopy(expected))
    for step, users in enumerate([[], [1], [0, 1, 2], [], [2]]):
        x = torch.randn(3, 4, 130, dtype=torch.double)
        if step == 3:
            for net in (model.module, expected):
                net.zero_grad()
            expected.mix.grad = torch.ones(131, 131).double()
            model.module.mix.grad = torch.ones_like(expected.mix.grad)
            if rank == 1:
                model.module.mix.grad = torch.ones_like(expected.mix)
        loss_of(model(x[rank], rank in users)).backward()
        for each in range(3):
            (loss_of(expected(x[each], each in users)) / 3).backward()
        torch.testing.assert_close(
            [param.grad for param in model.parameters()],
            [param.grad for param in expected.parameters()],
        )

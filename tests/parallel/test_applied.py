"""apply_optimizer_in_backward under a wrapper."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest
import torch

import costep
from costep.optim import apply_optimizer_in_backward
from tests.parallel.support import (
    Net,
    assert_weights,
    loss_of,
    on_threads,
    share,
    trained_alone,
)


@on_threads(2)
def test_without_a_hook_updates_begin_with_the_wrapper(rank):
    net = Net(0)
    handle = apply_optimizer_in_backward(
        torch.optim.AdamW, net.parameters(), {"lr": 0.01}, register_hook=False
    )
    loss_of(net(share(0))).backward()
    assert_weights(net, Net(0))
    net.zero_grad()
    model = costep.DistributedDataParallel(net)
    loss_of(model(share(0))).backward()
    assert_weights(model, trained_alone(range(1))[0])
    handle.remove()


def test_removing_after_a_peer_has_failed_frees_the_optimizer():
    freed = []
    wrapped = threading.Barrier(2)

    def run(rank):
        net = Net(0)
        handle = apply_optimizer_in_backward(
            torch.optim.AdamW, net.parameters(), {}
        )
        costep.DistributedDataParallel(net)
        wrapped.wait(60)
        if rank == 0:
            raise KeyError
        optimizer = weakref.ref(handle.optimizer)
        with pytest.raises(costep.CommError):
            handle.remove()
        del handle
        gc.collect()
        freed.append(optimizer() is None)

    with pytest.raises(KeyError):
        costep.spawn(run, 2, threads=True, timeout=timedelta(seconds=10))
    assert freed == [True]

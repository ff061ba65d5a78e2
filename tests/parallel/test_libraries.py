"""What other libraries do with a wrapper that they take for PyTorch's."""

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from costep import UsageError
from tests.parallel.support import (
    assert_weights,
    loss_of,
    on_threads,
    share,
    trained_alone,
    wrapped,
)


@on_threads(2)
def test_it_is_unwrapped_like_pytorchs(rank):
    model, _ = wrapped("averaged")
    assert isinstance(model, nn.parallel.DistributedDataParallel)
    assert set(get_model_state_dict(model)) == set(model.module.state_dict())


@on_threads(2)
def test_a_pipeline_decides_on_averaging_after_forward(rank):
    model, optimizer = wrapped("averaged")
    with model.no_sync():
        loss = loss_of(model(share(0)))
    model.reducer.prepare_for_backward([loss])
    loss.backward()
    optimizer.step()
    assert_weights(model, trained_alone(range(1))[0])


@on_threads(1)
def test_hooks_into_pytorchs_reducer_are_refused(rank):
    model, _ = wrapped("averaged")
    with pytest.raises(UsageError, match="fuse_optimizer"):
        model._register_fused_optim(torch.optim.SGD, 0.1)
    with pytest.raises(UsageError, match="not supported"):
        model._register_buffer_comm_hook(None, print)
    with pytest.raises(UsageError, match="PyTorch's own reducer"):
        model._update_process_group(None)
    assert model.to_kwargs((1,), {"a": 2}, 0) == (((1,),), ({"a": 2},))

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from costep import UsageError
from costep.optim import InBackwardHandle, apply_optimizer_in_backward
from tests.devices import PEER_COUNTS_ON_CPU

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def apply():
    """apply_optimizer_in_backward, undone when the test ends."""
    handles = []

    def call(*args, **kwargs):
        handles.append(apply_optimizer_in_backward(*args, **kwargs))
        return handles[-1]

    yield call
    for handle in handles:
        handle.remove()


def twins():
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)]
    model = nn.Sequential(*layers).double()
    return model, copy.deepcopy(model)


def batch():
    return torch.randn(3, 4, dtype=torch.float64, requires_grad=True)


def assert_same_weights(ours, theirs):
    assert_close(list(ours.parameters()), list(theirs.parameters()))


@pytest.mark.filterwarnings("error")
def test_two_optimizers_with_a_scheduler_and_resumed_state(apply):
    ours, theirs = twins()
    first = apply(torch.optim.AdamW, ours[:2].parameters(), {"lr": 0.1})
    apply(torch.optim.SGD, ours[2:].parameters(), {"lr": 0.1, "momentum": 0.9})
    peers = [
        torch.optim.AdamW(theirs[:2].parameters(), lr=0.1),
        torch.optim.SGD(theirs[2:].parameters(), lr=0.1, momentum=0.9),
    ]
    schedulers = [
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for optimizer in (first.optimizer, peers[0])
    ]
    for _ in range(4):
        x = batch()
        ours(x).square().sum().backward()
        theirs(x).square().sum().backward()
        for peer in peers:
            peer.step()
            peer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        assert all(param.grad is None for param in ours.parameters())
        assert_close(
            first.optimizer.state_dict()["state"],
            peers[0].state_dict()["state"],
            check_device=PEER_COUNTS_ON_CPU,
        )
        first.optimizer.load_state_dict(peers[0].state_dict())
    assert_same_weights(ours, theirs)


def test_a_gradient_is_freed_before_earlier_layers_run(apply):
    model, _ = twins()
    apply(torch.optim.SGD, model.parameters(), {})
    before = model[3].weight.clone()
    seen = []
    x = batch()
    x.register_hook(
        lambda _: seen.append(
            (model[3].weight.grad, model[3].weight.equal(before))
        )
    )
    model(x).sum().backward()
    assert seen == [(None, False)]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_eight_micro_batches_make_one_update(apply, reentrant):
    def loss(model, x, step):
        if reentrant is None:
            return model[: 4 if step < 5 else 3](x).sum()
        # The first gradients arrive in an inner pass; the last layer drops out.
        x = checkpoint(model[:2], x, use_reentrant=reentrant)
        tail = model[2 : 4 if step < 5 else 3]
        return checkpoint(tail, x, use_reentrant=reentrant).sum()

    ours, theirs = twins()
    handle = apply(
        torch.optim.Adam, ours.parameters(), {"lr": 0.1}, accumulation_steps=8
    )
    peer = torch.optim.Adam(theirs.parameters(), lr=0.1)
    for count in (8, 8, 3):
        for step in range(count):
            assert_same_weights(ours, theirs)
            x = batch()
            loss(ours, x, step).backward()
            loss(theirs, x, step).backward()
        if count < 8:
            handle.optimizer.step()
        peer.step()
        peer.zero_grad()
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_shared_weight_under_checkpointing(apply, reentrant):
    def loss(model, x):
        for _ in range(2):
            x = checkpoint(model[:2], x, use_reentrant=reentrant)
        return x.sum()

    ours, theirs = twins()
    apply(torch.optim.SGD, ours.parameters(), {"lr": 0.1})
    x = batch()
    if reentrant:
        with pytest.raises(UsageError, match="second gradient"):
            loss(ours, x).backward()
    else:
        loss(ours, x).backward()
        loss(theirs, x).backward()
        torch.optim.SGD(theirs.parameters(), lr=0.1).step()
        assert_same_weights(ours, theirs)


def test_training_continues_after_a_failed_pass(apply):
    ours, theirs = twins()
    apply(torch.optim.SGD, ours.parameters(), {"lr": 0.1})
    x = batch()
    hidden = ours[0](x)
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ours[1:](hidden).sum().backward()
    theirs.load_state_dict(ours.state_dict())
    ours(x).sum().backward()
    theirs(x).sum().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_same_weights(ours, theirs)


def test_survives_a_change_of_dtype_and_ignores_autograd_grad(apply):
    ours, theirs = twins()
    apply(torch.optim.SGD, ours.parameters(), {"lr": 0.1})
    x = batch().float()
    ours.float()
    torch.autograd.grad(ours(x).sum(), list(ours.parameters()))
    assert_same_weights(ours, theirs.float())
    ours(x.detach()).sum().backward()
    theirs(x.detach()).sum().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_same_weights(ours, theirs)


def test_lives_until_it_is_removed():
    param = torch.ones(2, requires_grad=True)
    handle = apply_optimizer_in_backward(torch.optim.SGD, [param], {"lr": 1})
    optimizer = weakref.ref(handle.optimizer)
    del handle
    gc.collect()
    param.sum().backward()
    assert param.tolist() == [0, 0]
    InBackwardHandle(optimizer()).remove()
    gc.collect()
    assert optimizer() is None
    param.sum().backward()
    assert (param.tolist(), param.grad.tolist()) == ([0, 0], [1, 1])


def test_refusals(apply):
    params = list(twins()[0].parameters())
    with pytest.raises(ValueError, match="max_grad_norm"):
        apply(torch.optim.SGD, params, {"max_grad_norm": 1.0})
    with pytest.raises(ValueError, match="accumulation_steps"):
        apply(torch.optim.SGD, params, {}, accumulation_steps=0)
    handle = apply(torch.optim.SGD, params[1:], {})
    with pytest.raises(ValueError, match="already belongs"):
        apply(torch.optim.Adam, params, {})
    with pytest.raises(RuntimeError, match="parameters cannot change"):
        handle.optimizer.add_param_group({"params": params[0]})
    params[1].sum().backward()
    assert params[1].grad is None


def test_unfreezing_later_is_refused(apply):
    model, _ = twins()
    model[0].requires_grad_(False)
    apply(torch.optim.SGD, model.parameters(), {})
    model.requires_grad_()
    with pytest.raises(RuntimeError, match="was frozen"):
        model(batch()).sum().backward()


def test_a_failed_first_pass_keeps_the_state_that_it_made(apply):
    model, _ = twins()
    handle = apply(torch.optim.Adam, model.parameters(), {})
    x = batch()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    assert handle.optimizer.state_dict()["state"][5]["step"] == 1


@pytest.mark.parametrize("wrap_first", [False, True])
def test_torchs_data_parallel_is_refused(
    apply, wrap_first, monkeypatch, device
):
    if device == "sim":
        pytest.skip("Gloo does not know the simulated GPU")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        model, before = twins()
        if wrap_first:
            wrapped = nn.parallel.DistributedDataParallel(model)
        apply(torch.optim.SGD, model.parameters(), {})
        if not wrap_first:
            wrapped = nn.parallel.DistributedDataParallel(model)
        with pytest.raises(RuntimeError, match="not averaged yet"):
            wrapped(batch()).sum().backward()
        assert_same_weights(model, before)
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("hooks_first", [False, True])
def test_user_hooks_and_a_change_of_dtype(apply, hooks_first):
    ours, theirs = (model.float() for model in twins())
    apply(torch.optim.SGD, ours.parameters(), {"lr": 0.1})
    for model in (ours, theirs):
        if not hooks_first:
            model.double()
        for param in model.parameters():
            param.register_hook(lambda grad: 2 * grad)
        model.double()
    x = batch()
    for model in (ours, theirs):
        model(x).square().sum().backward()
    torch.optim.SGD(theirs.parameters(), lr=0.1).step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_clipping_after_the_update_raises(apply):
    model, _ = twins()
    handle = apply(torch.optim.SGD, model[0].parameters(), {"lr": 0.1})
    model(batch()).sum().backward()
    with pytest.raises(UsageError, match="too late"):
        nn.utils.clip_grad_norm_(model[0].parameters(), 0.1)
    assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0  # the others
    handle.remove()
    assert nn.utils.clip_grad_norm_(model[0].parameters(), 0.1) == 0

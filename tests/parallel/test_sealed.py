"""With sharded gradients, nothing reads or writes what no rank has whole."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import costep
from costep import UsageError
from tests.devices import PEER_COUNTS_ON_CPU
from tests.parallel.support import (
    Net,
    assert_weights,
    batch,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)

modes = pytest.mark.parametrize("mode", ["sharded", "in_backward"])

USES = [
    lambda p: nn.utils.clip_grad_norm_([p], 1e-3),
    lambda p: nn.utils.clip_grad_value_([p], 1e3),
    lambda p: p.grad.data.mul_(2),
    lambda p: p.grad[0, 0].item(),
    lambda p: p.grad.data.view(-1)[3:4].fill_(0),
    lambda p: p.grad.zero_(),
    lambda p: p.grad.clone(),
    lambda p: p.grad.isfinite().all(),
    lambda p: p.grad.t() @ p.grad,
    lambda p: p.grad.numpy(),
    lambda p: p.grad.tolist(),
    lambda p: torch.from_dlpack(p.grad),
    lambda p: repr(p.grad),
    lambda p: torch.save(p.grad, io.BytesIO()),
    lambda p: copy.deepcopy(p.grad),
    lambda p: torch.distributed.all_reduce(p.grad.clone()),
    lambda p: torch.optim.SGD([p], 0.1).step(),
    lambda p: torch.optim.AdamW([p], weight_decay=0, fused=True).step(),
    lambda p: costep.optim.SGD([p], 0.1).step(),
]


@modes
@on_threads(2)
def test_any_use_of_a_gradient_raises_and_changes_nothing(rank, mode):
    def try_all():
        for use in USES:
            with pytest.raises(RuntimeError, match=r"sealed.*max_grad_norm"):
                use(model.module.middle.weight)

    model, optimizer = wrapped(mode)
    with model.no_sync():
        loss_of(model(share(0))).backward()
    try_all()
    loss_of(model(share(1))).backward()
    try_all()
    optimizer.step()
    expected, alone = trained_alone([])
    loss_of(expected(batch(0))).backward()
    train(expected, alone, [1], batch)
    assert_weights(model, expected)


@modes
@pytest.mark.parametrize("through_data", [False, True])
@on_threads(2)
def test_a_replaced_gradient(rank, mode, through_data):
    model, optimizer = wrapped(mode)
    loss_of(model(share(0))).backward()
    gain = model.module.gain
    if through_data:
        gain.grad.data = torch.ones_like(gain)
    else:
        gain.grad = torch.ones_like(gain)
    with pytest.raises(UsageError, match="'gain' was replaced"):
        optimizer.step()


@modes
@on_threads(2)
def test_a_write_through_an_older_reference(rank, mode):
    model, optimizer = wrapped(mode)
    flat = torch.zeros(100, dtype=torch.double)
    model.module.last.bias.grad = flat[10:13]
    loss_of(model(share(0))).backward()
    flat.mul_(0.5)
    with pytest.raises(UsageError, match=r"'last\.bias' was .* written"):
        optimizer.step()


@on_threads(2)
def test_an_update_in_backward_cannot_be_dropped(rank):
    model, optimizer = wrapped("in_backward")
    loss_of(model(share(0))).backward()
    model.zero_grad()
    with pytest.raises(UsageError, match="had already run"):
        optimizer.step()
    train(model, optimizer, [1])
    assert_weights(model, trained_alone(range(2))[0])


@on_threads(2)
def test_gradients_can_be_dropped(rank, backend):
    def run(net, optimizer, data):
        for step in range(3):
            loss_of(net(data(step))).backward()
            [*net.parameters()][step].grad = None
            optimizer.step()
            net.zero_grad()

    model, optimizer = wrapped("sharded")
    run(model, optimizer, share)
    expected, alone = trained_alone([])
    run(expected, alone, batch)
    assert_weights(model, expected)


@pytest.mark.parametrize("mode", ["fused", "sharded"])
@pytest.mark.parametrize("drops", [False, True])
@on_threads(2)
def test_unfusing_after_backward(rank, mode, drops):
    model, optimizer = wrapped(mode)
    loss_of(model(share(0))).backward()
    if drops:
        model.zero_grad()
    model.unfuse_optimizer(optimizer)
    optimizer.step()
    optimizer.zero_grad()
    train(model, optimizer, [1])
    assert_weights(model, trained_alone([1] if drops else [0, 1])[0])


@on_threads(2)
def test_the_stock_scaler_and_unscaling(rank):
    model, optimizer = wrapped("sharded")
    stock, ours = torch.amp.GradScaler("cpu"), costep.GradScaler()
    loss = loss_of(model(share(0))) * (torch.inf if rank else 1)
    ours.scale(stock.scale(loss)).backward()
    with pytest.raises(RuntimeError, match="max_grad_norm"):
        ours.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="costep's GradScaler"):
        stock.step(optimizer)
    assert_weights(model, Net(0))
    optimizer.zero_grad()
    ours.scale(loss_of(model(share(0)))).backward()
    ours.step(optimizer)
    assert_weights(model, trained_alone(range(1))[0])


@modes
@pytest.mark.usefixtures("device")
@on_threads(3)
def test_state_is_seen_only_when_consolidated(rank, backend, mode):
    def refuses():
        for look in (
            lambda: optimizer.state,
            optimizer.state_dict,
            lambda: copy.deepcopy(optimizer),
        ):
            with pytest.raises(UsageError, match="consolidate_state_dict"):
                look()

    model, optimizer = wrapped(mode)
    train(model, optimizer, range(2))
    refuses()
    optimizer.consolidate_state_dict(to=1)
    saved = optimizer.state_dict() if rank == 1 else refuses()
    train(model, optimizer, range(2, 4))
    refuses()
    assert_weights(model, trained_alone(range(4))[0])
    if rank == 1:
        expected = trained_alone(range(2))[1].state_dict()
        torch.testing.assert_close(
            saved["state"], expected["state"], check_device=PEER_COUNTS_ON_CPU
        )


class Recomputes(nn.Sequential):
    """Its first layer is recomputed with the last one's weight."""

    def forward(self, x):
        def first(x):
            return (self[0](x) @ self[1].weight.detach()).tanh()

        return self[1](checkpoint(first, x, use_reentrant=False))


@on_threads(1)
def test_all_of_a_pass_sees_the_weights_from_before_its_update(rank, backend):
    expected = Recomputes(nn.Linear(6, 6), nn.Linear(6, 6)).double()
    model = costep.DistributedDataParallel(
        copy.deepcopy(expected), bucket_cap_mb=0
    )
    optimizer = costep.optim.SGD(model.parameters(), 0.5)
    model.fuse_optimizer(optimizer, in_backward=True)
    # Gives the background thread the time to update the last layer.
    model.module[1].register_full_backward_hook(
        lambda *_: (
            torch.ones(500, 500).square().mm(torch.ones(500, 500)).sum()
            and None
        )
    )
    train(model, optimizer, range(3))
    train(
        expected, torch.optim.SGD(expected.parameters(), 0.5), range(3), batch
    )
    assert_weights(model, expected)

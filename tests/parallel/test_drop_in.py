"""What a program written for PyTorch's DistributedDataParallel expects."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import (
    default_hooks,
    powerSGD_hook,
)

import costep
from costep import DistributedDataParallel, UsageError
from tests.comm.jobs import on_ranks
from tests.parallel.support import (
    Net,
    assert_replicas_identical,
    assert_weights,
    batch,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)

WRAPPERS = [nn.parallel.DistributedDataParallel, DistributedDataParallel]


def normed(rank):
    torch.manual_seed(rank)
    layers = nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 2)
    return nn.Sequential(*layers).double()


def beside_pytorch(run):
    """Asserts that `run(wrapper)` gives the same with either wrapper."""
    theirs, ours = map(run, WRAPPERS)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:.*broadcast_buffers")
@pytest.mark.parametrize("broadcasts", [None, False])
@on_threads(3)
def test_buffers_and_evaluation_are_as_in_pytorch(rank, broadcasts):
    def run(wrapper):
        options = {} if broadcasts is None else {"broadcast_buffers": False}
        net = normed(rank)
        net[1].running_mean += rank
        model = wrapper(net, **options)
        train(model, torch.optim.SGD(model.parameters(), 0.1), range(3))
        with torch.no_grad():
            return model.eval()(batch(7)), model.state_dict()

    beside_pytorch(run)


@on_threads(2)
def test_a_buffer_that_forward_replaces_is_followed(rank):
    class Counting(nn.Linear):
        def forward(self, x):
            self.seen = x[0]
            return super().forward(x)

    net = Counting(6, 1).double()
    net.register_buffer("seen", None)
    model = DistributedDataParallel(net)
    loss_of(model(x := share(1))).backward()
    assert torch.equal(net.seen, batch(1)[0])
    assert torch.equal(x, share(1))


@pytest.mark.parametrize("forward_inside", [False, True])
@on_threads(2)
def test_the_forward_pass_decides_on_no_sync(rank, forward_inside):
    def run(wrapper):
        model = wrapper(normed(rank))
        model.require_backward_grad_sync = not forward_inside
        loss = loss_of(model(share(0)))
        model.require_backward_grad_sync = forward_inside
        loss.backward()
        return [param.grad for param in model.parameters()]

    beside_pytorch(run)


@pytest.mark.usefixtures("device")
@on_threads(2)
def test_a_static_graph_whose_first_pass_is_under_no_sync(rank, mode):
    model, optimizer = wrapped(mode, static_graph=True)
    with model.no_sync():
        for step in range(7):
            loss_of(model(share(step))).backward()
    train(model, optimizer, [7])
    expected = Net(0)
    (8 * loss_of(expected(torch.cat([*map(batch, range(8))])))).backward()
    torch.optim.AdamW(expected.parameters(), 0.01).step()
    assert_weights(model, expected)


@on_threads(2)
def test_a_gradient_that_the_user_keeps_is_not_overwritten(rank):
    model, optimizer = wrapped("averaged")
    kept, expected = [], []
    for step in range(3):
        loss_of(model(share(step))).backward()
        kept.append(model.module.mix.grad.numpy())
        expected.append(kept[-1].copy())
        optimizer.zero_grad()
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


@on_threads(2)
def test_buckets_follow_the_order_of_arrival(rank):
    model, optimizer = wrapped("averaged", bucket_cap_mb=0)
    names = {param: name for name, param in model.module.named_parameters()}
    events = []
    for param in filter(lambda param: param.requires_grad, names):
        param.register_post_accumulate_grad_hook(
            lambda param: events.append(("ready", names[param]))
        )

    def hook(state, bucket):
        events.extend(("sent", names[p]) for p in bucket.parameters())
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(None, hook)
    train(model, optimizer, range(1))
    events.clear()
    train(model, optimizer, range(1, 2))
    ready = [name for kind, name in events if kind == "ready"]
    assert events == [(k, name) for name in ready for k in ("ready", "sent")]
    assert_weights(model, trained_alone(range(2))[0])


@pytest.mark.usefixtures("device")
@on_threads(2)
def test_a_hook_sees_buckets_as_pytorch_shows_them(rank):
    model = DistributedDataParallel(normed(rank), bucket_cap_mb=1e-4)
    seen = []

    def hook(state, bucket):
        flat = torch.cat([p.grad.flatten() for p in bucket.parameters()])
        assert torch.equal(bucket.buffer(), flat)
        for param, grad in zip(
            bucket.parameters(), bucket.gradients(), strict=True
        ):
            assert torch.equal(param.grad, grad)
        seen.append((bucket.index(), bucket.is_last()))
        future = torch.futures.Future()
        future.set_result(torch.full_like(flat, state))
        return future

    model.register_comm_hook(3.0, hook)
    loss_of(model(share(0))).backward()
    assert len(seen) > 1
    assert seen == [(i, i + 1 == len(seen)) for i in range(len(seen))]
    assert all((param.grad == 3).all() for param in model.parameters())
    with pytest.raises(UsageError, match="only once"):
        model.register_comm_hook(3.0, hook)


def power_sgd_learns(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Linear(30, 30))
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = costep.optim.SGD(model.parameters(), 0.5)
    torch.manual_seed(rank)
    losses = []
    for _ in range(150):
        x = torch.randn(32, 30)
        loss = (model(x) - x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert state.compression_stats()[0] > 2
    assert losses[-1] < losses[0] / 50
    assert_replicas_identical(model)


def compiled_and_autocast(rank):
    def run(wrapper):
        net = normed(rank).float()
        model = wrapper(torch.compile(net, backend="aot_eager"))
        with torch.autocast("cpu", torch.bfloat16):
            loss_of(model(share(0).float()).float()).backward()
        return [param.grad for param in model.parameters()]

    beside_pytorch(run)
    for compile_outside in (False, True):
        net = Net(rank)
        inner = net if compile_outside else torch.compile(net, backend="eager")
        model = DistributedDataParallel(inner)
        optimizer = costep.optim.AdamW(model.parameters(), 0.01)
        model.fuse_optimizer(optimizer)
        outer = torch.compile(model, backend="eager")
        train(outer if compile_outside else model, optimizer, range(3))
        assert_weights(net, trained_alone(range(3))[0])


def loaders_fork_and_tensors_are_shared(rank):
    model, optimizer = wrapped()
    loader = torch.utils.data.DataLoader(
        [share(step) for step in range(3)],
        batch_size=None,
        num_workers=1,
        multiprocessing_context="fork",
    )
    for x in loader:
        loss_of(model(x)).backward()
        optimizer.step()
        if rank == 0:  # as sending them to another process does
            model.module.mix.grad.share_memory_()
            model.share_memory()
        optimizer.zero_grad(set_to_none=False)
    assert_weights(model, trained_alone(range(3))[0])


def test_what_needs_processes():
    on_ranks(
        2,
        False,
        power_sgd_learns,
        compiled_and_autocast,
        loaders_fork_and_tensors_are_shared,
    )


@pytest.mark.usefixtures("device")
@on_threads(2)
def test_one_rank_evaluates_saves_and_copies_a_fused_model(rank):
    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    expected = trained_alone(range(2))[0]
    if rank == 0:
        with torch.no_grad():
            torch.testing.assert_close(model(batch(9)), expected(batch(9)))
        files = io.BytesIO(), io.BytesIO(), io.BytesIO()
        torch.save(model.module.state_dict(), files[0])
        torch.save(expected.state_dict(), files[1])
        assert files[0].tell() == files[1].tell()
        torch.save(model, files[2])
        files[2].seek(0)
        twins = copy.deepcopy(model), torch.load(files[2], weights_only=False)
    train(model, optimizer, range(2, 4))
    assert_weights(model, trained_alone(range(4))[0])
    if rank == 0:
        for twin in twins:
            with torch.no_grad():
                torch.testing.assert_close(twin(batch(9)), expected(batch(9)))


@on_threads(2)
def test_a_copy_of_the_wrapper_trains_by_itself(rank):
    original, _ = wrapped()
    model = copy.deepcopy(original)
    train(model, torch.optim.AdamW(model.parameters(), 0.01), range(2))
    assert_weights(model, trained_alone(range(2))[0])
    assert_weights(original, Net(0))


@on_threads(2)
def test_a_second_wrapper_takes_the_model_over(rank):
    old, stale = wrapped("sharded")
    old.module.frozen.requires_grad_()
    model = DistributedDataParallel(old.module)
    optimizer = costep.optim.AdamW(model.parameters(), 0.01)
    model.fuse_optimizer(optimizer)
    train(model, optimizer, range(2))
    expected = Net(0).requires_grad_()
    train(
        expected, torch.optim.AdamW(expected.parameters(), 0.01), [0, 1], batch
    )
    assert_weights(model, expected)
    for use in (lambda: old(share(0)), stale.step):
        with pytest.raises(UsageError, match="wrapped again"):
            use()
    with pytest.raises(UsageError, match="wrap shared parameters once"):
        DistributedDataParallel(old.module.first)


@on_threads(2)
def test_a_converted_model_can_be_wrapped_again(rank):
    old = DistributedDataParallel(nn.Linear(1, 1))
    old(torch.ones(1)).backward()
    model = DistributedDataParallel(old.module.double())
    model.zero_grad()
    model(torch.full([1], rank).double()).backward()
    assert model.module.weight.grad.item() == 0.5


@on_threads(4)
def test_subgroups_and_ignored_parameters(rank):
    pair, _ = dist.new_subgroups(2)
    net = nn.Linear(1, 1)
    nn.init.constant_(net.weight, rank)
    nn.init.constant_(net.bias, rank)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        net, ["bias"]
    )
    model = DistributedDataParallel(net, process_group=pair)
    (model(torch.full([1], float(rank))) * rank).sum().backward()
    assert (net.weight.item(), net.bias.item()) == (rank // 2 * 2, rank)
    assert net.weight.grad.item() == [0.5, 6.5][rank // 2]
    assert net.bias.grad.item() == rank


@on_threads(2)
def test_an_embedding_that_only_later_passes_use(rank):
    tables = nn.ModuleList(nn.Embedding(5, 2, sparse=True) for _ in range(2))
    model = DistributedDataParallel(tables)
    for used in range(2):
        model.zero_grad()
        tables[used * rank](torch.tensor([rank])).sum().backward()
    assert tables[1].weight.grad.is_sparse
    assert tables[1].weight.grad.to_dense()[:, 0].tolist() == [0, 0.5, 0, 0, 0]

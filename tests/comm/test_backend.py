"""PyTorch's own distributed code on the back end "costep"."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import costep
from tests.comm.jobs import on_ranks

Op = dist.ReduceOp


def every_call(group, asynchronous, sparse=True):
    """The outputs of each call of torch.distributed on three ranks."""
    rank = dist.get_rank()
    outputs = []

    def sample(*shape):
        count = torch.Size(shape).numel()
        return (torch.arange(count) * (rank + 2) % 17).float().view(shape)

    def parts():
        return list(sample(3, 4).clone())

    def call(function, *args, **kwargs):
        work = function(*args, group=group, async_op=asynchronous, **kwargs)
        if asynchronous:
            work.wait()
        outputs.append(args)

    for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX):
        call(dist.all_reduce, sample(5), op=op)
    for op in (Op.BAND, Op.BOR, Op.BXOR):
        call(dist.all_reduce, sample(5).int(), op=op)
    call(dist.all_reduce, torch.complex(sample(5), -sample(5)))
    call(dist.all_reduce_coalesced, [sample(5), sample(2, 3)])
    call(dist.broadcast, sample(5), src=1)
    call(dist.all_gather, parts(), sample(4))
    call(dist.all_gather_into_tensor, sample(12), sample(4))
    call(
        dist.all_gather_coalesced, [parts()[:2] for _ in range(3)], parts()[:2]
    )
    call(dist.gather, sample(4), parts() if rank == 2 else None, dst=2)
    call(dist.scatter, sample(4), parts() if rank == 1 else None, src=1)
    call(dist.reduce_scatter, sample(4), parts())
    call(dist.reduce_scatter_tensor, sample(4), sample(12))
    splits = [rank] * 3, [0, 1, 2]
    call(dist.all_to_all_single, sample(3 * rank, 2), sample(3, 2), *splits)
    call(dist.barrier)
    if sparse:
        call(dist.all_reduce, sample(3, 4).to_sparse())
        outputs[-1] = outputs[-1][0].to_dense()
    call(dist.reduce, sample(5), dst=0)
    if rank != 0:
        outputs.pop()  # Gloo overwrites these

    received = sample(6)
    operations = [
        dist.P2POp(dist.isend, sample(6), (rank + 1) % 3, group, tag=4),
        dist.P2POp(dist.irecv, received, (rank - 1) % 3, group, tag=4),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    return [*outputs, received]


def matches_gloo(rank):
    gloo = dist.new_group(backend="gloo")
    expected = every_call(gloo, False)
    for asynchronous in (False, True):
        assert_close(every_call(None, asynchronous), expected, rtol=0, atol=0)


def does_what_gloo_cannot(rank):
    x = torch.tensor([rank + 1.0])
    dist.all_reduce(x, dist._make_nccl_premul_sum(float(rank)))
    assert x.item() == 0 * 1 + 1 * 2 + 2 * 3
    received = [torch.empty(r) for r in range(3)]
    dist.all_to_all(received, [torch.full((rank,), 10.0 * r) for r in range(3)])
    assert torch.cat(received).tolist() == [10.0 * rank] * 3
    gathered = [torch.empty(3), torch.empty(6)]
    with dist._coalescing_manager():
        for whole in gathered:
            part = torch.full((len(whole) // 3,), float(rank))
            dist.all_gather_into_tensor(whole, part)
    assert [t.tolist() for t in gathered] == [[0, 1, 2], [0, 0, 1, 1, 2, 2]]


def futures_chain(rank):
    def again(future):
        work = dist.all_reduce(future.value()[0], group=world, async_op=True)
        return work.get_future().wait()[0]

    world = dist.group.WORLD
    work = dist.all_reduce(torch.ones(2), async_op=True)
    assert work.get_future().then(again).wait().tolist() == [9, 9]


def callbacks_wait_for_later_calls(rank):
    x, y = torch.ones(2), torch.ones(2)
    first = dist.all_reduce(x, async_op=True)
    second = dist.all_reduce(y, async_op=True)
    first.get_future().then(lambda _: second.wait()).wait()
    second.wait()  # on a GPU, only the callback's stream has waited so far
    assert (x + y).tolist() == [6, 6]


def objects_and_any_source(rank):
    everyone = [None] * 3
    dist.all_gather_object(everyone, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * r} for r in range(3)]
    message = [rank, "hello"]
    dist.broadcast_object_list(message, src=2)
    assert message == [2, "hello"]
    own = [None]
    dist.scatter_object_list(own, list("abc") if rank == 0 else None)
    assert own == ["abc"[rank]]
    x = torch.tensor([rank])
    if rank == 0:
        assert {(dist.recv(x), x.item()) for _ in range(2)} == {(1, 1), (2, 2)}
    else:
        dist.send(x, 0)


def subgroups(rank):
    ends = dist.new_group([0, 2])
    x = torch.tensor([rank + 1.0])
    if rank == 1:
        with pytest.warns(UserWarning, match="does not belong"):
            dist.all_reduce(x, group=ends)
    else:
        dist.broadcast(x, src=2, group=ends)
    assert x.item() == (2 if rank == 1 else 3)


def model_and_batch():
    torch.manual_seed(0)
    with torch.device("cpu"):  # thread ranks share a GPU's generator
        model = nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 2))
        batch = torch.randn(12, 7)
    device = torch.get_default_device()
    return model.to(device), batch.to(device)


def train(model, batch):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(4):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def stock_ddp(rank):
    model, batch = model_and_batch()
    alone = copy.deepcopy(model)
    train(alone, batch)
    ddp = nn.parallel.DistributedDataParallel(
        model, find_unused_parameters=True
    )
    train(ddp, batch.chunk(dist.get_world_size())[rank])
    assert_close(model.state_dict(), alone.state_dict())


def fully_sharded_on_a_mesh(rank):
    from torch.distributed.fsdp import fully_shard

    for shape, names in (((4,), None), ((2, 2), ("replicate", "shard"))):
        model, batch = model_and_batch()
        alone = copy.deepcopy(model)
        train(alone, batch)
        mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        train(model, batch.chunk(4)[rank])
        whole = {k: v.full_tensor() for k, v in model.state_dict().items()}
        assert_close(whole, alone.state_dict())


def refused_asynchronous_calls_change_nothing(rank):
    x = torch.arange(3.0) + rank
    sparse = x.long().to_sparse()
    for words, function, *args in (
        ("3 x 3", dist.all_gather_into_tensor, torch.ones(8), x),
        ("avg", dist.all_reduce, x.long(), Op.AVG),
        ("avg", dist.all_reduce, sparse, Op.AVG),
        ("band", dist.all_reduce_coalesced, [x, x + 1], Op.BAND),
        ("add up", dist.all_to_all_single, x, x, [1, 1, 1], [2, 2, 2]),
        ("own part", dist.reduce_scatter, torch.ones(2), [x] * 3),
    ):
        if rank == 1:
            with pytest.raises(costep.UsageError, match=words):
                function(*args, async_op=True)
    dist.all_reduce(x, async_op=True).wait()
    assert x.tolist() == [3, 6, 9]


CALLS = [
    refused_asynchronous_calls_change_nothing,
    matches_gloo,
    does_what_gloo_cannot,
    futures_chain,
    callbacks_wait_for_later_calls,
    objects_and_any_source,
    subgroups,
    stock_ddp,
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("check", CALLS)
def test_on_threads(check, device):
    if device != "cpu" and check is matches_gloo:
        pytest.skip("Gloo lacks most calls on a GPU")
    on_ranks(3, True, check)


def test_on_processes():
    on_ranks(3, False, *CALLS)


@pytest.mark.parametrize("threads", [True, False])
def test_fully_shard(threads):
    on_ranks(4, threads, fully_sharded_on_a_mesh)


def test_a_mismatch_raises_on_every_rank():
    def mismatched(rank):
        with pytest.raises(
            costep.CommError, match=r"rank 0 has 3 .* rank 1 has 4"
        ):
            dist.all_reduce(torch.ones(3 + rank))

    costep.spawn(mismatched, 2, threads=True)


@pytest.mark.skipif(
    torch.__version__ < "2.14", reason="PyTorch 2.11 allows it only on Gloo"
)
@pytest.mark.parametrize(
    ("seconds", "words"), [(0.1, "for rank 1"), (0, "timeout of 0 ms")]
)
def test_a_monitored_barrier_raises_at_its_timeout(seconds, words):
    def late(rank):
        spare = dist.new_group()
        if rank == 0:
            with pytest.raises(dist.DistBackendError, match=words):
                dist.monitored_barrier(timeout=timedelta(seconds=seconds))
        dist.barrier(spare)

    costep.spawn(late, 2, threads=True)


def test_the_profiler_shows_each_collective():
    def profiled(rank):
        with torch.profiler.profile() as profile:
            dist.all_reduce(torch.ones(3))
            dist.broadcast(torch.ones(3), 0, async_op=True).wait()
        return {event.name for event in profile.events()}

    (names,) = costep.spawn(profiled, 1, threads=True)
    assert {"costep::all_reduce", "costep::broadcast"} <= names

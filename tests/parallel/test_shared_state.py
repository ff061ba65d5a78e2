"""Where a fused optimizer's weights and state lie, and who can read them."""

import copy
import gc
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

import costep
from costep import UsageError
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


def held_share(optimizer, param):
    """How much of a parameter's state is on this rank, without a look at it."""
    return vars(optimizer)["state"][param]["exp_avg"].numel() / param.numel()


def on_hosts_of_two_and_one(rank):
    os.environ["COSTEP_HOST"] = f"host{rank // 2}"
    group = dist.new_group()
    for options, expected in [
        ({}, 1 if rank == 2 else 1 / 2),
        ({"shard_gradients": True}, 1 / 3),
    ]:
        layer = nn.Linear(96, 10)
        model = costep.DistributedDataParallel(layer, process_group=group)
        optimizer = costep.optim.AdamW(model.parameters())
        model.fuse_optimizer(optimizer, **options)
        train(model, optimizer, range(2), lambda _: torch.rand(96))
        assert held_share(optimizer, layer.weight) == expected


def test_state_is_divided_among_the_ranks_that_share_memory():
    costep.spawn(on_hosts_of_two_and_one, 3)


@on_threads(2)
def test_one_rank_reads_the_whole_state_and_gives_it_back(rank):
    model, optimizer = wrapped()
    weight = model.module.mix
    train(model, optimizer, range(2))
    if rank == 1:
        saved = pickle.loads(pickle.dumps(optimizer.state_dict()))
        expected = trained_alone(range(2))[1].state_dict()
        torch.testing.assert_close(saved["state"], expected["state"])
        torch.testing.assert_close(
            copy.deepcopy(optimizer).state_dict()["state"], expected["state"]
        )
        assert held_share(optimizer, weight) == 1
    train(model, optimizer, [2])
    assert held_share(optimizer, weight) < 0.6
    assert_weights(model, trained_alone(range(3))[0])


@on_threads(2)
def test_state_stays_divided_while_the_ranks_gradients_are_equal(rank):
    def hook(state, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0] / 2)

    model, optimizer = wrapped()
    model.register_comm_hook(None, hook)
    train(model, optimizer, range(2))
    assert held_share(optimizer, model.module.mix) < 0.6
    with model.no_sync():
        train(model, optimizer, [2])
    assert held_share(optimizer, model.module.mix) == 1
    expected, alone = trained_alone(range(2))
    train(expected, alone, [2])
    torch.testing.assert_close(model.module.state_dict(), expected.state_dict())


@on_threads(2)
def test_an_edit_on_one_rank_alone_is_refused(rank):
    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    if rank == 0:
        optimizer.state[model.module.mix]["exp_avg"][-1, -1] *= 2
    loss_of(model(share(2))).backward()
    with pytest.raises(UsageError, match="alike on every rank"):
        optimizer.step()
    if rank == 0:
        optimizer.state[model.module.mix]["exp_avg"][-1, -1] /= 2
    optimizer.step()
    assert_weights(model, trained_alone(range(3))[0])


@on_threads(2)
def test_a_state_outlives_the_peers_optimizer(rank):
    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    if rank == 0:
        del model, optimizer
        gc.collect()
    dist.barrier()
    if rank == 1:
        torch.testing.assert_close(
            optimizer.state_dict()["state"],
            trained_alone(range(2))[1].state_dict()["state"],
        )


@on_threads(2)
def test_an_optimizer_goes_on_under_a_new_wrapper(rank):
    model, optimizer = wrapped()
    train(model, optimizer, range(2))
    model = costep.DistributedDataParallel(model.module)
    train(model, optimizer, [2])
    model.fuse_optimizer(optimizer)
    train(model, optimizer, [3])
    assert held_share(optimizer, model.module.mix) < 0.6
    assert_weights(model, trained_alone(range(4))[0])


@on_threads(2)
def test_parameters_that_come_to_share_memory(rank):
    def run(net, optimizer, data):
        train(net, optimizer, range(1), data)
        bare = getattr(net, "module", net)
        bare.spare.weight.data = bare.middle.weight.data
        train(net, optimizer, range(1, 3), data)

    model, optimizer = wrapped()
    run(model, optimizer, share)
    expected = Net(0)
    alone = torch.optim.AdamW(expected.parameters(), 0.01, foreach=False)
    run(expected, alone, batch)
    assert_weights(model, expected)


def in_a_child(work, meanwhile):
    """The result or error of `work`, in a child forked before `meanwhile`."""
    (wait, go), (results, report) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.read(wait, 1)
            result = work()
        except Exception as error:
            result = str(error)
        finally:
            with os.fdopen(report, "wb") as pipe:
                pickle.dump(result, pipe)
            os._exit(0)
    os.close(report)
    meanwhile()
    os.write(go, b"!")
    with os.fdopen(results, "rb") as pipe:
        result = pickle.load(pipe)
    os.waitpid(child, 0)
    return result


def fork_writers(rank):
    torch.set_num_threads(1)
    for mode in ("fused", "sharded", "in_backward", "zero"):
        model, optimizer = wrapped("averaged" if mode == "zero" else mode)
        addresses = [param.data_ptr() for param in model.parameters()]
        if mode == "zero":
            optimizer = costep.optim.ZeroRedundancyOptimizer(
                model.parameters(), torch.optim.AdamW, lr=0.01
            )
        train(model, optimizer, [0])
        go_on = lambda: train(model, optimizer, [1])  # noqa: B023, E731
        saved = in_a_child(model.module.state_dict, go_on)
        torch.testing.assert_close(saved, trained_alone([0])[0].state_dict())
        assert addresses == [param.data_ptr() for param in model.parameters()]
        if mode == "fused":
            assert "before the fork" in in_a_child(optimizer.state_dict, go_on)
            saved = in_a_child(optimizer.state_dict, lambda: None)
            expected = trained_alone([0, 1, 1])[1].state_dict()
            torch.testing.assert_close(saved["state"], expected["state"])


def test_a_forked_child_keeps_the_weights_of_its_moment():
    costep.spawn(fork_writers, 2)


@on_threads(2)
def test_each_rank_may_have_parameters_of_its_own(rank):
    def run(fuses):
        model = costep.DistributedDataParallel(Net(0))
        own = [torch.ones(3, requires_grad=True) for _ in range(2 + rank)]
        groups = [{"params": own[1:], "lr": 0.1 + rank}]
        optimizer = costep.optim.AdamW(
            [*groups, {"params": model.parameters()}]
        )
        if fuses:
            model.fuse_optimizer(optimizer)
        for step in range(4):
            if step == 2 and rank == 0:
                optimizer.add_param_group({"params": own[0]})
            sum(own).square().sum().backward()
            train(model, optimizer, [step])
            optimizer.__setstate__({"param_groups": optimizer.param_groups})
        return own, model.state_dict(), optimizer.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)

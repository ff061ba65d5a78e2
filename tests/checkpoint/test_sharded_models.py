"""Models under fully_shard, tensor parallelism and pipelines."""

import json
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    parallelize_module,
)
from torch.testing import assert_close

import costep
from costep import checkpoint
from costep.averaging import DiLoCoAverager, PeriodicModelAverager
from costep.optim import PostLocalSGDOptimizer


def network():
    torch.manual_seed(0)
    layers = nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 7), nn.Linear(7, 1)
    return nn.Sequential(*layers).double()


def loss_at(model, step, replica=0):
    generator = torch.Generator().manual_seed(10 * step + replica)
    x = torch.randn(4, 5, dtype=torch.double, generator=generator)
    return (model(x) - x[:, :1]).square().mean()


def train(model, optimizer, steps, replica=0):
    for step in steps:
        loss_at(model, step, replica).backward()
        optimizer.step()
        optimizer.zero_grad()


def whole(model):
    return {
        name: value.full_tensor() if isinstance(value, DTensor) else value
        for name, value in model.state_dict().items()
    }


def split(model, mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def layouts():
    """Ways to divide a model among four ranks."""
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    return [
        lambda model: fully_shard(model, mesh=line),
        lambda model: fully_shard(
            split(model, grid["inner"]), mesh=grid["outer"]
        ),
        lambda model: split(model, grid["inner"]),
        lambda model: model,
        lambda model: fully_shard(model, mesh=grid),
    ]


def reference(steps):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    optimizer.register_step_pre_hook(
        lambda *_: (nn.utils.clip_grad_norm_(model.parameters(), 0.5), None)[1]
    )
    train(model, optimizer, range(steps))
    return model, optimizer


def moves_between_meshes(folder):
    ways = layouts()
    for number, divide in enumerate([*ways, *ways[:2]]):
        model = divide(network())
        optimizer = costep.optim.AdamW(
            model.parameters(), lr=0.01, max_grad_norm=0.5
        )
        state = {"model": model, "optimizer": optimizer}
        if number > 0:
            checkpoint.load(state, folder)
        train(model, optimizer, range(2 * number, 2 * number + 2))
        checkpoint.save(state, folder)
        assert_close(whole(model), reference(2 * number + 2)[0].state_dict())
    saved = checkpoint.read(folder)
    expected = reference(14)[1].state_dict()["state"]
    assert_close(saved["optimizer"]["state"], expected)
    manifest = json.loads((folder / "costep-checkpoint.json").read_text())
    assert manifest["version"] == 2

    # PyTorch's optimizer, ZeRO and a DTensor among plain data take it too.
    model = ways[0](network())
    stock = torch.optim.AdamW(model.parameters())
    average = {n: torch.zeros_like(p) for n, p in model.named_parameters()}
    plain = network()
    zero = costep.optim.ZeroRedundancyOptimizer(
        plain.parameters(), costep.optim.AdamW
    )
    with pytest.warns(UserWarning, match="max_grad_norm"):
        checkpoint.load({"model": model, "optimizer": stock}, folder)
    checkpoint.load({"model": plain, "optimizer": zero}, folder)
    checkpoint.load({"model": dict(reversed(average.items()))}, folder)
    for index, (name, param) in enumerate(model.named_parameters()):
        moment = stock.state[param]["exp_avg"]
        assert moment.placements == param.placements
        assert_close(moment.full_tensor(), expected[index]["exp_avg"])
        assert_close(average[name].full_tensor(), saved["model"][name])
    zero.consolidate_state_dict(None)
    assert_close(zero.state_dict()["state"], expected)


def refuses_a_part_of_the_mesh(folder):
    mesh = init_device_mesh("cpu", (4,))
    state = {"x": distribute_tensor(torch.arange(9.0), mesh, [Shard(0)])}
    with pytest.raises(checkpoint.CheckpointError, match="shards of 'x'"):
        checkpoint.save(state, folder / str(dist.get_rank()), no_dist=True)


def averages_sharded_replicas(folder):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "shard"))
    replica, group = grid["replica"].get_local_rank(), grid.get_group("replica")

    def start(kind, sharded):
        model = network()
        if sharded:
            fully_shard(model, mesh=grid["shard"])
        inner = costep.optim.AdamW(model.parameters(), lr=0.01)
        options = {"delay": 1, "fragments": 2} if kind is DiLoCoAverager else {}
        averager = kind(3, 0, group, **options)
        optimizer = PostLocalSGDOptimizer(inner, averager, average_state=True)
        return {"model": model, "optimizer": optimizer}

    for kind in (PeriodicModelAverager, DiLoCoAverager):
        expected = start(kind, sharded=False)
        train(*expected.values(), range(14), replica)
        for number, sharded in enumerate([True, True, False, True]):
            state = start(kind, sharded)
            if number > 0:
                checkpoint.load(state, folder / "local")
            steps = range(4 * number, min(4 * number + 4, 14))
            train(*state.values(), steps, replica)
            checkpoint.save(state, folder / "local")
        assert_close(whole(state["model"]), whole(expected["model"]))
    outer = state["optimizer"].state_dict()["averager"]["parameters"][0]
    assert outer["global"].to_local().shape == (3, 5)

    with pytest.raises(costep.UsageError, match="hold different shards"):
        costep.averaging.average_parameters(state["model"].parameters())


def clips_scales_and_keeps_masters(_folder):
    mesh = init_device_mesh("cpu", (4,))
    torch.manual_seed(0)
    plain = torch.randn(9, 3).half()
    sharded = distribute_tensor(plain.clone(), mesh, [Shard(0)])
    pair = [
        costep.optim.AdamW([p], lr=0.1, master_weights=True, max_grad_norm=1)
        for p in (plain, sharded)
    ]
    for _ in range(3):
        plain.grad = torch.randn(9, 3).half()
        sharded.grad = distribute_tensor(plain.grad, mesh, [Shard(1)])
        for optimizer in pair:
            optimizer.grad_scale = torch.tensor(2.0)
            optimizer.step()
    assert pair[0].grad_norm == pytest.approx(pair[1].grad_norm)
    assert_close(
        pair[1].state[sharded]["master_weight"].full_tensor(),
        pair[0].state[plain]["master_weight"],
    )


def all_of_them(folder, _rank):
    moves_between_meshes(folder / "meshes")
    refuses_a_part_of_the_mesh(folder)
    averages_sharded_replicas(folder)
    clips_scales_and_keeps_masters(folder)


def test_dtensors_on_four_processes(tmp_path):
    costep.spawn(partial(all_of_them, tmp_path), 4)


def stage_of(names):
    layers = dict(network().named_children())
    model = nn.Sequential(OrderedDict((name, layers[name]) for name in names))
    optimizer = costep.optim.AdamW(model.parameters(), lr=0.01)
    return {"model": model, "optimizer": optimizer}


def set_gradients(model, step):
    for name, param in model.named_parameters():
        param.grad = (param.detach() + step + int(name[0])).sin()


def test_the_stages_of_a_pipeline_save_one_model(tmp_path):
    def work(cuts, step, rank):
        state = stage_of(cuts[rank])
        if step > 0:
            checkpoint.load(state, tmp_path)
        set_gradients(state["model"], step)
        state["optimizer"].step()
        checkpoint.save(state, tmp_path)

    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    every_cut = [["02", "3"], ["3", "0", "2"], ["023"], ["0", "23", "0", "23"]]
    for step, cuts in enumerate(every_cut):
        costep.spawn(partial(work, cuts, step), len(cuts), threads=True)
        set_gradients(model, step)
        optimizer.step()
    saved = checkpoint.read(tmp_path)
    assert_close(saved["model"], dict(model.state_dict()))
    assert_close(saved["optimizer"]["state"], optimizer.state_dict()["state"])

    with pytest.raises(checkpoint.CheckpointError, match=r"'3.bias'.*any rank"):
        costep.spawn(partial(work, ["0", "2"], 9), 2, threads=True)


def test_stages_that_reuse_a_name_stay_apart(tmp_path):
    def build(rank, seed):
        torch.manual_seed(seed)
        return nn.Sequential(
            *(nn.Linear(2, 2) for _ in range(min(rank, 1) + 1))
        )

    def work(rank):
        saved, loaded = build(rank, rank), build(rank, 7)
        checkpoint.save({"model": saved}, tmp_path)
        checkpoint.load({"model": loaded}, tmp_path)
        assert_close(loaded.state_dict(), saved.state_dict())

    costep.spawn(work, 3, threads=True)

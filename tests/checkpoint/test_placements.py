"""A checkpoint moves between placements and numbers of ranks."""

import itertools

import pytest
import torch
from torch import nn

import costep
from costep import checkpoint
from costep.checkpoint import CheckpointError
from tests.checkpoint.support import (
    OPTIONS,
    PENDING,
    Net,
    Trainer,
    assert_close,
    assert_identical,
    groups_of,
    listing,
    loss_of,
    on_ranks,
)

RULES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop"
RULES += " Rprop SGD"


@pytest.fixture(scope="module")
def unbroken():
    return Trainer("torch").train(6).weights()


@pytest.mark.parametrize(
    ("before", "after"), list(itertools.product(Trainer.PLACEMENTS, repeat=2))
)
def test_three_ranks_save_and_two_resume(tmp_path, unbroken, before, after):
    on_ranks(3, lambda _: Trainer(before).train(3).save(tmp_path))

    def resume(_):
        trainer = Trainer(after, seed=1, lr=9.0)
        return trainer.load(tmp_path).train(3).weights()

    for weights in on_ranks(2, resume):
        assert_close(weights, unbroken)


@pytest.mark.parametrize("placement", Trainer.PLACEMENTS)
def test_going_back_to_a_checkpoint_repeats_every_bit(tmp_path, placement):
    def work(_):
        trainer = Trainer(placement).train(3).save(tmp_path)
        first = trainer.train(3).weights()
        assert_identical(trainer.load(tmp_path).train(3).weights(), first)

    on_ranks(3, work)


@pytest.mark.parametrize("placement", Trainer.PLACEMENTS)
def test_one_process_and_a_job_exchange_checkpoints(
    tmp_path, unbroken, placement
):
    Trainer("torch").save(tmp_path)  # before there is any state

    def work(_):
        Trainer(placement, seed=1).train(1).load(tmp_path).train(3).save(
            tmp_path
        )

    on_ranks(4, work)
    alone = Trainer("local", seed=2).load(tmp_path)
    assert_close(alone.train(3).weights(), unbroken)


@pytest.mark.parametrize("after", ["fused", "torch_ddp"])
@pytest.mark.parametrize(
    "formats", [(True, False), (False, True), (True, True)]
)
def test_the_memory_format_may_change(tmp_path, unbroken, formats, after):
    on_ranks(
        3, lambda _: Trainer("fused", 0, formats[0]).train(3).save(tmp_path)
    )

    def resume(_):
        options = {"fused": True} if after == "torch_ddp" else {}
        trainer = Trainer(after, 1, formats[1], **options)
        return trainer.load(tmp_path).train(3).weights()

    assert_close(on_ranks(2, resume)[1], unbroken)


def test_state_is_whole_again_after_consolidation(tmp_path):
    expected = Trainer("torch").train(3).save(tmp_path).optimizer.state_dict()

    def work(_):
        trainer = Trainer("fused_sharded", seed=1).train(1)
        trainer.optimizer.consolidate_state_dict()
        trainer.load(tmp_path)
        with pytest.raises(costep.UsageError, match="consolidate_state_dict"):
            trainer.optimizer.state_dict()
        trainer.optimizer.consolidate_state_dict()
        return trainer.optimizer.state_dict()["state"]

    assert_identical(on_ranks(2, work)[1], expected["state"])


def test_an_optimizer_in_backward_resumes(tmp_path):
    def train(net, steps):
        for step in steps:
            loss_of(net, step).backward()

    nets = [Net(0), Net(1)]
    handles = [
        costep.optim.apply_optimizer_in_backward(
            torch.optim.AdamW, groups_of(net), OPTIONS
        )
        for net in nets
    ]
    train(nets[0], range(3))
    checkpoint.save({"model": nets[0], "optimizer": handles[0]}, tmp_path)
    checkpoint.load({"model": nets[1], "optimizer": handles[1]}, tmp_path)
    states = [handle.optimizer.state_dict()["state"] for handle in handles]
    assert_identical(*states)
    for net, handle in zip(nets, handles, strict=True):
        train(net, range(3, 6))
        handle.remove()
    assert_identical(nets[1].state_dict(), nets[0].state_dict())


def step_with(net, optimizer, steps, rank=0, size=1):
    for step in steps:
        loss_of(net, step, rank, size).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("rule", RULES.split())
def test_shards_export_to_torch_optim(tmp_path, rule):
    options = {"lr": 0.05} | ({"momentum": 0.9} if rule == "SGD" else {})

    def work(rank):
        ddp = costep.DistributedDataParallel(Net(channels_last=True))
        optimizer = getattr(costep.optim, rule)(ddp.parameters(), **options)
        ddp.fuse_optimizer(optimizer)
        step_with(ddp, optimizer, range(3), rank, 3)
        checkpoint.save({"model": ddp, "optimizer": optimizer}, tmp_path)

    on_ranks(3, work)
    nets = [Net(0), Net(1)]
    kind = getattr(torch.optim, rule)
    optimizers = [
        kind(nets[0].parameters(), **options),
        kind(nets[1].parameters()),
    ]
    step_with(nets[0], optimizers[0], range(5))
    exported = checkpoint.read(tmp_path)
    nets[1].load_state_dict(exported["model"])
    optimizers[1].load_state_dict(exported["optimizer"])
    step_with(nets[1], optimizers[1], range(3, 5))
    # NAdam's running product is float32 here, and float64 in between there.
    torch.testing.assert_close(nets[1].state_dict(), nets[0].state_dict())


def test_master_weights_keep_their_precision(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        ddp = costep.DistributedDataParallel(nn.Linear(40, 7).bfloat16())
        optimizer = costep.optim.AdamW(
            ddp.parameters(), master_weights=not seed
        )
        ddp.fuse_optimizer(optimizer)
        return {"model": ddp, "optimizer": optimizer}

    def train(state, steps):
        for step in steps:
            x = torch.arange(40.0).add(step).sin().bfloat16()
            state["model"](x).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        state["optimizer"].consolidate_state_dict()
        return state["optimizer"].state_dict()["state"]

    def work(_):
        first, second = make(0), make(1)
        train(first, range(3))
        checkpoint.save(first, tmp_path)
        checkpoint.load(second, tmp_path)
        resumed = train(second, range(3, 6))
        assert resumed[0]["master_weight"].dtype == torch.float32
        assert_identical(resumed, train(first, range(3, 6)))

    on_ranks(2, work)


def test_an_optimizer_with_any_state_resumes(tmp_path):
    def make(seed):
        net = Net(seed)
        params = [p for p in net.parameters() if p.requires_grad]
        return {
            "model": net,
            "optimizer": torch.optim.LBFGS(params, max_iter=3),
        }

    def step(state):
        def closure():
            state["optimizer"].zero_grad()
            loss = loss_of(state["model"], 0)
            loss.backward()
            return loss

        state["optimizer"].step(closure)
        return state["model"].state_dict()

    first, second = make(0), make(1)
    step(first)
    checkpoint.save(first, tmp_path)
    checkpoint.load(second, tmp_path)
    assert_identical(step(second), step(first))


def test_parameters_are_matched_by_name(tmp_path):
    nets = [Net(0), Net(1)]
    first = torch.optim.Adam(nets[0].parameters())
    second = costep.optim.Adam(reversed(list(nets[1].parameters())))
    step_with(nets[0], first, range(2))
    checkpoint.save({"model": nets[0], "optimizer": first}, tmp_path)
    with pytest.raises(CheckpointError, match="has shape"):
        checkpoint.load({"optimizer": second}, tmp_path)  # so by position
    checkpoint.load({"optimizer": second, "model": nets[1]}, tmp_path)
    for old, new in zip(*(net.parameters() for net in nets), strict=True):
        assert_identical(second.state[new], first.state[old])


def test_a_parameter_outside_the_model_leaves_the_others_named(tmp_path):
    def make(order):
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        scale = nn.Parameter(torch.ones(4))
        optimizer = torch.optim.Adam(order([*net.parameters(), scale]))
        return {"model": net, "scale": scale, "optimizer": optimizer}

    def moments(state):
        params = [*state["model"].parameters(), state["scale"]]
        return [state["optimizer"].state[param] for param in params]

    first, second = make(list), make(reversed)
    first["model"](first["scale"]).square().sum().backward()
    first["optimizer"].step()
    checkpoint.save(first, tmp_path)
    checkpoint.load(second, tmp_path)
    assert_identical(moments(second), moments(first))


def test_a_parameter_of_another_group_is_refused(tmp_path):
    def make(order):
        net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        groups = [{"params": layer.parameters()} for layer in order(net)]
        return {"model": net, "optimizer": torch.optim.Adam(groups)}

    checkpoint.save(make(list), tmp_path)
    with pytest.raises(CheckpointError, match="not in the same group"):
        checkpoint.load(make(reversed), tmp_path)


def test_the_loss_of_clipping_is_announced(tmp_path):
    Trainer("local", max_grad_norm=1.0).save(tmp_path)
    with pytest.warns(UserWarning, match="max_grad_norm"):
        trainer = Trainer("torch").load(tmp_path)
    assert "max_grad_norm" not in trainer.optimizer.param_groups[0]


def test_only_real_wrappers_leave_the_names(tmp_path):
    def make():
        inner = nn.ModuleDict({"module": nn.Linear(2, 2)})
        return nn.Sequential(inner, nn.Linear(2, 2))

    wrapped, plain = make(), make()
    expected = wrapped.state_dict()
    wrapped[1] = torch.compile(wrapped[1], backend="eager")
    wrapped = torch.compile(nn.DataParallel(wrapped), backend="eager")
    checkpoint.save({"model": wrapped}, tmp_path)
    assert_identical(checkpoint.read(tmp_path)["model"], dict(expected))
    checkpoint.save({"model": plain}, tmp_path)
    checkpoint.load({"model": wrapped}, tmp_path)
    assert_identical(expected, plain.state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, costep.optim.AdamW])
def test_state_moves_to_a_device_and_back(tmp_path, device, kind):
    net = Net(1)
    with torch.device("cpu"):
        source = Trainer("torch").train(3).save(tmp_path)
        state = {"model": net, "optimizer": kind(groups_of(net))}
        checkpoint.load(state, tmp_path)
        moment = state["optimizer"].state[net.gain]["exp_avg"]
        assert moment.device.type == device
        checkpoint.save(state, tmp_path)
    saved = checkpoint.read(tmp_path)
    assert_identical(saved["model"], source.weights())
    assert_identical(
        saved["optimizer"]["state"], source.optimizer.state_dict()["state"]
    )


@pytest.mark.parametrize("placement", ["fused", "zero_by_element"])
def test_shards_on_a_device_resume(tmp_path, device, placement):
    on_ranks(3, lambda _: Trainer(placement).train(3).save(tmp_path))

    def resume(_):
        trainer = Trainer(placement, seed=1).load(tmp_path)
        weights = trainer.train(3).weights()
        return {name: tensor.cpu() for name, tensor in weights.items()}

    with torch.device("cpu"):
        alone = Trainer("torch").load(tmp_path).train(3)
    assert_close(on_ranks(2, resume)[1], alone.weights())


def test_ranks_share_the_writing_and_store_nothing_twice(tmp_path):
    def work(_):
        torch.manual_seed(0)
        net = nn.Sequential(*(nn.Linear(128, 128) for _ in range(9)))
        net[8].weight = net[0].weight
        ddp = costep.DistributedDataParallel(net)
        optimizer = costep.optim.Adam(net.parameters())
        ddp.fuse_optimizer(optimizer)
        ddp(torch.ones(128)).sum().backward()
        optimizer.step()
        sent = costep.counters().bytes
        checkpoint.save({"model": ddp, "optimizer": optimizer}, tmp_path)
        whole = 3 * sum(p.nbytes for p in net.parameters())
        return whole, costep.counters().bytes - sent

    whole, sent = max(on_ranks(4, work))
    sizes = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    assert sizes == pytest.approx([whole / 4] * 4, rel=0.03)
    assert sent < whole / 20


def test_a_subgroup_and_one_rank_can_save_on_their_own(tmp_path):
    def work(rank):
        pair = torch.distributed.new_group([1, 2])
        if rank == 0:
            checkpoint.save({"who": rank}, tmp_path / "one", no_dist=True)
        else:
            checkpoint.save({"who": rank}, tmp_path / "two", process_group=pair)

    on_ranks(3, work)
    assert checkpoint.read(tmp_path / "one") == {"who": 0}
    for rank in range(2):
        assert checkpoint.read(tmp_path / "two", rank=rank) == {"who": rank + 1}


@pytest.mark.parametrize("placement", ["fused_sharded", "zero_by_tensor"])
def test_one_rank_alone_cannot_save_sharded_state(tmp_path, placement):
    def work(rank):
        state = Trainer(placement).train(1).state
        with pytest.raises(CheckpointError, match="group that shares"):
            checkpoint.save(state, tmp_path / str(rank), no_dist=True)
        assert listing(tmp_path / str(rank)) == {PENDING: b""}

    on_ranks(2, work)


def test_one_rank_alone_saves_a_fused_optimizer(tmp_path):
    def work(rank):
        state = Trainer("fused").train(3).state
        if rank == 1:
            checkpoint.save(state, tmp_path, no_dist=True)

    on_ranks(2, work)
    resumed = Trainer("torch", seed=1)
    resumed.load(tmp_path)
    assert_close(
        resumed.train(3).weights(), Trainer("torch").train(6).weights()
    )


def test_a_load_in_inference_mode_leaves_a_state_that_trains(tmp_path):
    def work(rank):
        Trainer("fused").train(3).save(tmp_path)
        resumed = Trainer("fused", seed=1)
        with torch.inference_mode():
            resumed.load(tmp_path)
        return resumed.train(3).weights()

    expected = Trainer("torch").train(6).weights()
    assert_close(on_ranks(2, work)[0], expected)

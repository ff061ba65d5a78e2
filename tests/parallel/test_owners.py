"""Rules that need whole tensors, and coded state, in every placement.

All ranks see the same batch, so that the average is one process's gradient to
the bit, on 1, 2 or 4 ranks.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import costep
from costep import checkpoint
from costep.averaging import DiLoCoAverager
from costep.optim import Adafactor, AdamW, Muon, muon_groups
from tests.parallel.support import (
    Net,
    assert_weights,
    batch,
    loss_of,
    on_threads,
    share,
)

PLACEMENTS = ["fused", "sharded", "in_backward", "zero"]
INT8 = {"state_dtype": torch.int8}
RULES = {
    "Muon": (torch.float32, Muon, {"normuon": True}),
    "Muon in 8 bits": (torch.float32, Muon, INT8),
    "Adafactor": (torch.float32, Adafactor, {}),
    "AdamW in 8 bits": (torch.float32, AdamW, INT8),
    "rounded AdamW": (torch.bfloat16, AdamW, {"stochastic_rounding": True}),
}


class Run:
    def __init__(self, name, placement=None, seed=0, **changes):
        self.dtype, kind, options = RULES[name]
        with torch.device("cpu"):  # thread ranks share a GPU's generator
            torch.manual_seed(seed)
            net = nn.Sequential(
                nn.Conv2d(3, 12, 3),
                nn.Flatten(),
                *(
                    nn.Linear(*sizes)
                    for sizes in ((12, 70), (70, 33), (33, 33))
                ),
                nn.Linear(33, 2),
            )
        self.net = self.model = net.to(
            torch.get_default_device(),
            self.dtype,
            memory_format=torch.channels_last,
        )
        params = (
            muon_groups(net, filters=True) if kind is Muon else net.parameters()
        )
        options = {"lr": 0.01} | options | changes
        if placement:
            self.model = costep.DistributedDataParallel(
                net, bucket_cap_mb=0.005
            )
        if placement == "zero":
            zero = costep.optim.ZeroRedundancyOptimizer
            self.optimizer = zero(params, kind, **options)
        else:
            self.optimizer = kind(params, **options)
        if placement in PLACEMENTS[:3]:
            self.model.fuse_optimizer(
                self.optimizer,
                placement == "in_backward",
                placement == "sharded",
            )
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        for step in steps:
            x = torch.arange(108.0).add(step).square().sin().view(4, 3, 3, 3)
            loss_of(self.model(x.to(self.dtype))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def everything(self):
        self.optimizer.consolidate_state_dict(None)
        return self.net.state_dict(), self.optimizer.state_dict()["state"]


@pytest.fixture(autouse=True)
def one_thread():
    """The bits of oneDNN's convolution depend on a rank's share of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def on_ranks(size, work):
    return costep.spawn(lambda _: work(), size, threads=True)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.usefixtures("backend")
def test_ranks_have_the_bits_of_one_process(
    name, placement, device, monkeypatch
):
    if device != "cpu" and name == "AdamW in 8 bits":
        # The GPU's kernel takes a shard of the filters, but not all of them in
        # channels-last order. Those go to ATen, which rounds differently.
        monkeypatch.setenv("COSTEP_ISA", "aten")
    (expected,) = on_ranks(1, lambda: Run(name).train(range(4)).everything())
    for actual in on_ranks(
        2, lambda: Run(name, placement).train(range(4)).everything()
    ):
        assert_identical(actual, expected)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("fused", "zero"),
        ("sharded", "fused"),
        ("zero", None),
        (None, "sharded"),
    ],
)
def test_a_resume_on_other_ranks_is_exact(tmp_path, name, before, after):
    def first():
        run = Run(name, before).train(range(2))
        checkpoint.save(run.state, tmp_path)
        return run.train(range(2, 4)).everything()

    def second():
        run = Run(name, after, seed=1)
        checkpoint.load(run.state, tmp_path)
        return run.train(range(2, 4)).everything()

    expected = on_ranks(2, first)[0]
    assert_identical(on_ranks(4, second)[3], expected)


@pytest.mark.parametrize("placement", ["fused", "zero"])
@pytest.mark.parametrize("dtypes", [(None, torch.int8), (torch.int8, None)])
def test_shards_convert_as_a_whole_state_does(tmp_path, placement, dtypes):
    name = "AdamW in 8 bits"

    def save():
        run = Run(name, placement, state_dtype=dtypes[0]).train(range(2))
        checkpoint.save(run.state, tmp_path)

    def load(placement):
        run = Run(name, placement, state_dtype=dtypes[1])
        checkpoint.load(run.state, tmp_path)
        return run.train(range(2)).everything()

    on_ranks(3, save)
    expected = on_ranks(1, lambda: load(None))[0]
    assert_identical(on_ranks(2, lambda: load(placement))[1], expected)
    if dtypes[1] is None:
        run = Run(name)
        run.state["optimizer"] = theirs = torch.optim.AdamW(
            run.net.parameters()
        )
        checkpoint.load(run.state, tmp_path)
        run.optimizer = theirs
        torch.testing.assert_close(
            run.train(range(2)).net.state_dict(), expected[0]
        )


def test_a_new_state_dtype_takes_effect_or_is_refused():
    def work(placement):
        run = Run("AdamW in 8 bits", placement, state_dtype=None)
        for state_dtype in (None, torch.int8, torch.bfloat16):
            run.optimizer.param_groups[0]["state_dtype"] = state_dtype
            run.train(range(2))
        return run.everything()

    expected = on_ranks(1, lambda: work(None))[0]
    assert_identical(on_ranks(2, lambda: work("fused"))[0], expected)
    with pytest.raises(costep.UsageError, match="sharded for another state_dt"):
        on_ranks(2, lambda: work("zero"))


@on_threads(3)
def test_each_matrix_has_one_owner_and_the_costs_are_even(rank):
    params = [torch.zeros(64, 64) for _ in range(3)]
    params += [torch.zeros(8, 512) for _ in range(6)]  # as large, but cheaper
    zero = costep.optim.ZeroRedundancyOptimizer(params, torch.optim.Muon)
    for param in params:
        param.grad = torch.ones_like(param)
    zero.step()
    kept = [
        zero.optim.state[p]["momentum_buffer"].numel() / 4096 for p in params
    ]
    assert set(kept) == {0, 1}
    assert (sum(kept[:3]), sum(kept[3:])) == (1, 2)


@on_threads(2)
def test_muon_works_inside_diloco(rank):
    def trained(averager):
        net = nn.Linear(6, 9, bias=False).double()
        nn.init.ones_(net.weight)
        optimizer = Muon(net.parameters(), lr=0.1)
        for step in range(5):
            loss_of(net(share(step))).backward()
            optimizer.step()
            optimizer.zero_grad()
            averager(net, optimizer, step)
        return net.weight

    def by_hand(net, _, step):
        if step % 2 == 0:
            dist.all_reduce(net.weight.detach().div_(2))

    diloco = DiLoCoAverager(
        2, outer_class=torch.optim.SGD, outer_options={"lr": 1}
    )
    torch.testing.assert_close(
        trained(lambda net, *_: diloco.average_parameters(net.parameters())),
        trained(by_hand),
    )


def search(model, data):
    optimizer = costep.optim.LBFGS(
        [
            p
            for p in model.parameters()
            if p.requires_grad and p.is_contiguous()
        ],
        max_iter=4,
        line_search_fn="strong_wolfe",
    )

    def closure():
        model.zero_grad()
        loss = loss_of(model(data(0)))
        loss.backward()
        return loss

    return [optimizer.step(closure=closure).item() for _ in range(2)]


@on_threads(3)
def test_the_line_search_of_lbfgs_sees_the_whole_loss(rank):
    alone, model = Net(0), costep.DistributedDataParallel(Net(rank))
    assert search(model, share) == pytest.approx(search(alone, batch))
    assert_weights(model, alone, 1e-8)
    with pytest.raises(costep.UsageError, match="cannot be divided"):
        costep.optim.ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.LBFGS
        )
    cause = "LBFGS needs" if rank > 0 else None
    with pytest.raises(costep.CommError, match=cause), model.join():
        if rank > 0:
            search(model, share)


@on_threads(2)
def test_a_group_with_its_own_rule_has_its_own_defaults_under_zero(rank):
    groups = muon_groups(nn.Sequential(nn.Linear(3, 3)), exclude=[])
    zero = costep.optim.ZeroRedundancyOptimizer(
        groups, Muon, eps=0.1, maximize=True
    )
    assert [group["eps"] for group in zero.param_groups] == [0.1, 1e-8]
    assert all(group["maximize"] for group in zero.param_groups)


@on_threads(2)
def test_a_fused_muon_follows_a_loaded_reshape(rank):
    def make(reshape):
        net = nn.ParameterList([torch.ones(2, 5, 3)])
        return net, Muon(net.parameters(), reshape=reshape, normuon=True)

    (net, fused), (twin, plain) = make("stack"), make("flatten")
    model = costep.DistributedDataParallel(net)
    model.fuse_optimizer(fused)
    fused.load_state_dict(plain.state_dict())
    for each, optimizer in (net, fused), (twin, plain):
        each[0].grad = torch.arange(30.0).view(2, 5, 3)
        optimizer.step()
    assert_identical(fused.state_dict()["state"], plain.state_dict()["state"])


@on_threads(2)
def test_codes_cannot_be_averaged(rank):
    run = Run("AdamW in 8 bits")
    run.optimizer = costep.optim.PostLocalSGDOptimizer(
        run.optimizer, DiLoCoAverager(2), average_state=True
    )
    with pytest.raises(costep.UsageError, match="average_state"):
        run.train(range(1))

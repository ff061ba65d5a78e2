import copy
import resource
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import costep.checkpoint
import costep.optim
from costep import UsageError, autograd, rpc
from costep.optim import DistributedOptimizer
from tests.rpc.workers import holds_nothing
from tests.support import run

pytestmark = pytest.mark.usefixtures("job")

EXAMPLES = Path(__file__).parents[2] / "examples"


class SignSGD(torch.optim.Optimizer):
    """Has no costep rule, and keeps state that is no tensor."""

    def __init__(self, params, lr=0.01):
        if lr > 1:
            raise ValueError("too steep")
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (p for p in group["params"] if p.grad is not None):
                steps = self.state[param].setdefault("steps", [])
                steps.append(None)
                param -= (
                    group["lr"] / len(steps) * (param.grad + param.grad.sign())
                )


def place(tensors):
    """Copies of `tensors` on three owners, of which this worker is one."""
    return [
        rpc.remote(i % 3, torch.nn.Parameter, (tensor.detach(),))
        for i, tensor in enumerate(tensors)
    ]


def loss_of(tables, sparse=False):
    value = torch.ones(())
    for table in tables:
        rows = torch.embedding(table, torch.tensor([0, 2]), sparse=sparse)
        value = value.sin() * rows + rows.square()
    return value.sum()


class Twins:
    """The same training, distributed and in PyTorch alone."""

    def __init__(self, sparse=False):
        generator = torch.Generator().manual_seed(0)
        self.params = [
            torch.randn(3, 4, generator=generator).requires_grad_()
            for _ in range(4)
        ]
        self.rrefs, self.sparse = place(self.params), sparse

    def step(self, ours, theirs, passes=1, before_step=lambda: None):
        theirs.zero_grad()
        with autograd.context() as context_id:
            for _ in range(passes):
                loss = loss_of([r.to_here() for r in self.rrefs], self.sparse)
                autograd.backward(context_id, [loss])
                loss_of(self.params, self.sparse).backward()
            ours.step(context_id)
        before_step()
        theirs.step()
        assert_close([rref.to_here() for rref in self.rrefs], self.params)


RULES = "Adadelta Adafactor Adagrad Adam AdamW Adamax ASGD NAdam RAdam RMSprop"
RULES += " Rprop SGD"
CLASSES = [getattr(torch.optim, name) for name in RULES.split()]
CLASSES += [torch.optim.SparseAdam, torch.optim.ASGD, SignSGD]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_rule_matches_local_training_and_trades_state(cls):
    twins = Twins(sparse=cls is torch.optim.SparseAdam)
    ours = DistributedOptimizer(cls, twins.rrefs, 0.02)
    theirs = cls(twins.params, 0.02)
    for _ in range(3):
        twins.step(ours, theirs)
    saved = ours.state_dict()
    ours = DistributedOptimizer(cls, twins.rrefs, lr=0.5)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    theirs = cls(twins.params, lr=0.5)
    theirs.load_state_dict(saved)
    for _ in range(3):
        twins.step(ours, theirs)


@pytest.mark.parametrize(
    ("cls", "local"),
    [(costep.optim.Adam, torch.optim.Adam), (SignSGD, SignSGD)],
)
def test_groups_schedulers_clipping_and_accumulation(cls, local):
    twins = Twins()

    def groups(params):
        return [{"params": params[:2], "lr": 0.1}, {"params": params[2:3]}]

    ours = DistributedOptimizer(cls, groups(twins.rrefs), max_grad_norm=0.5)
    theirs = local(groups(twins.params))
    schedulers = [
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
        for optimizer in (ours, theirs)
    ]
    stepped = twins.params[:3]

    def clip():
        norm = torch.nn.utils.clip_grad_norm_(stepped, 0.5)
        assert ours.grad_norm == pytest.approx(norm.item(), rel=1e-5)

    for _ in range(4):
        twins.step(ours, theirs, passes=2, before_step=clip)
        for scheduler in schedulers:
            scheduler.step()
    ours.add_param_group({"params": twins.rrefs[3], "lr": 0.3})
    theirs.add_param_group({"params": twins.params[3], "lr": 0.3})
    stepped = twins.params
    twins.step(ours, theirs, before_step=clip)
    for group in ours.param_groups:
        group["max_grad_norm"] = None
    twins.step(ours, theirs)
    assert ours.grad_norm is None


def step_down(optimizer, *rrefs):
    with autograd.context() as context_id:
        autograd.backward(context_id, [r.to_here().sum() for r in rrefs])
        optimizer.step(context_id)


class Counting(torch.optim.Optimizer):
    """Counts in its group, and gives its parameters new memory."""

    def __init__(self, params, lr=1):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for param in (p for p in group["params"] if p.grad is not None):
                param.data = param.data - group["lr"] * group["count"]


def test_what_an_optimizer_keeps_in_its_groups_lasts():
    _, a, b = place([torch.zeros(1)] * 3)
    optimizer = DistributedOptimizer(Counting, [a])
    step_down(optimizer, a)
    step_down(optimizer, a)
    optimizer.param_groups[0]["lr"] = 10
    optimizer.add_param_group({"params": b})
    step_down(optimizer, a)
    assert a.to_here().item() == -33
    saved = optimizer.state_dict()
    assert saved["param_groups"][0]["count"] == 3
    optimizer.load_state_dict(saved)
    step_down(optimizer, a)
    assert a.to_here().item() == -73


def test_overlapping_forward_passes_do_not_starve_a_step():
    rref = rpc.remote(1, torch.nn.Parameter, (torch.zeros(1),))
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref], lr=1)
    stop = threading.Event()

    def evaluate():
        while not stop.is_set():
            with autograd.context():
                rpc.rpc_sync(1, time.sleep, (0.7,))

    with ThreadPoolExecutor(2) as threads:
        for _ in range(2):
            threads.submit(evaluate)
            time.sleep(0.45)
        try:
            step_down(optimizer, rref)
        finally:
            stop.set()
    assert rref.to_here().item() == -1


def test_an_owner_that_the_pass_never_reached_does_nothing():
    rrefs = place([torch.ones(1)] * 3)
    optimizer = DistributedOptimizer(torch.optim.SGD, rrefs, 1, weight_decay=1)
    step_down(optimizer, rrefs[1])
    with autograd.context() as context_id:
        autograd.backward(context_id, [rrefs[2].to_here().sum()])
        optimizer.zero_grad()
        with pytest.warns(UserWarning, match="no gradient"):
            optimizer.step(context_id)
    assert [rref.to_here().item() for rref in rrefs] == [1, -1, 1]
    with pytest.raises(UsageError, match=f"context with id {context_id}"):
        optimizer.step(context_id)


def test_construction_raises_the_constructors_error():
    rrefs = place([torch.ones(1)] * 3)
    with pytest.raises(ValueError, match=r"(?s)3 of 3 owners.*too steep"):
        DistributedOptimizer(SignSGD, rrefs, lr=2)
    with pytest.raises(ValueError, match="lr"):
        DistributedOptimizer(torch.optim.SGD, rrefs, lr=-1)
    with pytest.raises(TypeError, match=r"RRef\(param\)"):
        DistributedOptimizer(torch.optim.SGD, [torch.ones(1)])
    with pytest.raises(UsageError, match="Python list, not a tensor"):
        DistributedOptimizer(torch.optim.SGD, [rpc.remote(1, list)])
    with pytest.raises(ValueError, match="empty"):
        DistributedOptimizer(torch.optim.SGD, [])


def test_a_step_reports_each_owner_that_failed():
    a, b, c = place([torch.ones(3, 1)] * 3)
    optimizer = DistributedOptimizer(torch.optim.Adam, [a, b, c], lr=1)
    with autograd.context() as context_id:
        sparse = loss_of([b.to_here(), c.to_here()], sparse=True)
        autograd.backward(context_id, [a.to_here().sum(), sparse])
        each = r"(?s)2 of 3 owners.*'worker1'.*sparse.*'worker2'.*sparse"
        with pytest.raises(UsageError, match=each):
            optimizer.step(context_id)
    assert_close(a.to_here().data, torch.zeros(3, 1))


def test_a_bad_state_changes_no_owner():
    twins = Twins()
    ours = DistributedOptimizer(torch.optim.Adam, twins.rrefs)
    theirs = torch.optim.Adam(twins.params)
    twins.step(ours, theirs)
    saved = ours.state_dict()
    saved["param_groups"][0]["lr"] = 5
    saved["state"][1]["exp_avg"] += 1
    saved["state"][2]["exp_avg"] = torch.zeros(7)
    with pytest.raises(UsageError, match=r"(?s)'worker2'.*exp_avg"):
        ours.load_state_dict(saved)
    twins.step(ours, theirs)


def resident_bytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize()


def test_ten_thousand_contexts_leave_nothing_behind():
    module = rpc.RemoteModule("worker1", torch.nn.Linear, (32, 32))
    optimizer = DistributedOptimizer(
        torch.optim.SGD, module.remote_parameters()
    )
    x, sizes = torch.randn(8, 32), []
    for steps in (1000, 9000):
        for _ in range(steps):
            with autograd.context() as context_id:
                y = module.get_module_rref().remote().forward(x).to_here()
                autograd.backward(context_id, [y.square().mean()])
                optimizer.step(context_id)
        sizes.append([rpc.rpc_sync(rank, resident_bytes) for rank in (0, 1)])
    for early, late in zip(*sizes, strict=True):
        assert late - early < 9000 * 200
    del module, optimizer
    assert holds_nothing(4)


def call(module, x):
    return module(x)


def test_a_step_without_any_gradient_warns():
    module = rpc.RemoteModule("worker1", torch.nn.Linear, (2, 1))
    params = module.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.SGD, params)
    too_early = module(torch.ones(2)).sum()
    with autograd.context() as context_id:
        autograd.backward(context_id, [too_early])
        with pytest.warns(UserWarning, match="inside the context"):
            optimizer.step(context_id)


def test_remote_module():
    module = rpc.RemoteModule("rank:1/cpu", torch.nn.BatchNorm1d, (2,))
    x = torch.randn(4, 2)
    local = torch.nn.BatchNorm1d(2)
    assert_close(rpc.rpc_sync(2, call, (module, x)), local(x))
    parent = torch.nn.Sequential(module, torch.nn.Linear(2, 2)).eval()
    assert_close(module.forward_async(x).wait(), local.eval()(x))
    again = rpc.RemoteModule.init_from_module_rref(
        "worker1", module.get_module_rref()
    )
    assert_close(again(x), local(x))
    assert [r.owner_name() for r in again.remote_parameters()] == [
        "worker1"
    ] * 2
    for refused in (module.parameters, parent.state_dict):
        with pytest.raises(UsageError, match="remote_parameters"):
            refused()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        parent.cpu()
    with pytest.warns(UserWarning, match="does not reach .* 'worker1'"):
        assert parent.half()[1].weight.dtype == torch.float16
    with pytest.raises(UsageError, match=r"nn\.Module"):
        rpc.RemoteModule("worker1", list)


def test_a_parent_cannot_leave_a_remote_module_out(tmp_path):
    module = rpc.RemoteModule("worker1", torch.nn.Linear, (2, 2))
    parent = torch.nn.Sequential(torch.nn.Linear(2, 2), module)
    for refused in (
        lambda: torch.optim.SGD(parent.parameters()),
        lambda: list(parent.buffers()),
        lambda: rpc.rpc_sync(2, torch.nn.Module.zero_grad, (parent,)),
        lambda: costep.checkpoint.save({"model": parent}, tmp_path),
    ):
        with pytest.raises(UsageError, match=r"'worker1'.* remote_parameters"):
            refused()


@pytest.mark.parametrize(
    ("name", "size"),
    [("split_model", 3), ("parameter_server", 3), ("hybrid", 3)],
)
def test_the_examples_learn(name, size):
    script = EXAMPLES / f"{name}.py"
    result = run("costep-run", "-n", size, sys.executable, script)
    assert result.returncode == 0, result.stderr
    losses = [line.split()[-3::2] for line in result.stdout.splitlines()]
    assert losses and all(
        float(last) < float(first) / 10 for first, last in losses
    )

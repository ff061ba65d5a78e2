"""Several trainers over the same parameters."""

import ctypes
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from costep import autograd, rpc
from costep.optim import DistributedOptimizer
from tests.rpc.test_optimizer import Counting, step_down

pytestmark = pytest.mark.usefixtures("job")


def train(cls, rref, steps, hogwild=False):
    optimizer = DistributedOptimizer(cls, [rref], lr=1, hogwild=hogwild)
    for _ in range(steps):
        step_down(optimizer, rref)


class PlainSGD(torch.optim.SGD):
    """As a subclass, it runs in Python."""


def test_eight_trainers_lose_no_update():
    rref = rpc.remote(1, torch.nn.Parameter, (torch.zeros(100_000),))
    classes = [torch.optim.SGD, PlainSGD] * 4
    torch.futures.wait_all(
        [rpc.rpc_async(i // 2, train, (classes[i], rref, 25)) for i in range(8)]
    )
    assert rref.to_here().unique().tolist() == [-200]


def test_hogwild_steps_leave_the_version_alone_and_follow_a_move():
    param = torch.nn.Parameter(torch.zeros(1))
    rref = rpc.RRef(param)
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref], 1, hogwild=True)
    step_down(optimizer, rref)
    param.data = param.data * 10
    step_down(optimizer, rref)
    assert (param.item(), param._version) == (-11, 0)


def test_a_function_in_a_context_can_step_its_own_worker():
    rref = rpc.remote(1, torch.nn.Parameter, (torch.zeros(1),))
    with autograd.context():
        rpc.rpc_sync(1, train, (torch.optim.SGD, rref, 2))
    assert rref.to_here().item() == -2


USES = {
    "linear": torch.nn.functional.linear,
    "matmul": torch.matmul,
    "multiply": torch.mul,
    "layer_norm": lambda x, w: torch.layer_norm(x, w.shape, w).sin(),
    "checkpoint": functools.partial(checkpoint, torch.mul, use_reentrant=False),
}


def use(how, x, rref):
    return USES[how](x, rref.local_value()).sum()


@pytest.mark.parametrize("hogwild", [False, True])
@pytest.mark.parametrize("how", USES)
def test_another_trainer_steps_between_forward_and_backward(how, hogwild):
    old, x = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    rref = rpc.remote(1, torch.nn.Parameter, (old,))
    ours = DistributedOptimizer(torch.optim.SGD, [rref], hogwild=hogwild)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, use, (how, x, rref))
        rpc.rpc_sync(2, train, (torch.optim.SGD, rref, 1, hogwild))
        if how == "checkpoint" and not hogwild:
            with pytest.raises(RuntimeError, match="cannot be recomputed"):
                autograd.backward(context_id, [loss])
            return
        autograd.backward(context_id, [loss])
        gradient = autograd.get_gradients(context_id)[x]
        ours.step(context_id)
    if not hogwild or how != "layer_norm":
        USES[how](x, old - 1 if hogwild else old).sum().backward()
        assert_close(gradient, x.grad)


@torch.no_grad()
def meddle(rref):
    rref.local_value().add_(1)


def overwrite(x):
    y = x.exp()
    return y.add_(1)


def test_other_changes_in_place_are_still_caught():
    rref = rpc.remote(1, torch.nn.Parameter, (torch.ones(2),))
    optimizer = DistributedOptimizer(torch.optim.SGD, [rref])
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        losses = [rpc.rpc_sync(1, use, ("multiply", x, rref))]
        rpc.rpc_sync(1, meddle, (rref,))
        step_down(optimizer, rref)
        losses.append(rpc.rpc_sync(1, overwrite, (x,)).sum())
        for loss in losses:
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                autograd.backward(context_id, [loss])


def hold_the_gil(inside, release):
    """Opens a pipe and waits on another, in C calls that keep the GIL."""
    libc = ctypes.PyDLL(None)
    sys.setswitchinterval(1000)
    waiting = os.open(release, os.O_RDWR)
    libc.close(libc.open(os.fsencode(inside), os.O_WRONLY))
    libc.read(waiting, ctypes.create_string_buffer(1), 1)
    sys.setswitchinterval(0.005)
    os.close(waiting)


def test_a_step_completes_while_another_thread_holds_the_owners_gil(tmp_path):
    inside, release = tmp_path / "inside", tmp_path / "release"
    os.mkfifo(inside)
    os.mkfifo(release)
    module = rpc.RemoteModule("worker1", torch.nn.Linear, (2, 1))
    _, bias = rrefs = module.remote_parameters()
    before = bias.to_here()
    optimizer = DistributedOptimizer(torch.optim.Adam, rrefs, lr=1)
    with autograd.context() as context_id:
        autograd.backward(context_id, [module(torch.ones(2)).sum()])
        with ThreadPoolExecutor(1) as outside_the_context:
            call = rpc.rpc_async, 1, hold_the_gil, (inside, release)
            holder = outside_the_context.submit(*call).result()
        inside.read_bytes()
        try:
            optimizer.step(context_id)
            assert not holder.done()
        finally:
            release.write_bytes(b"x")
    holder.wait()
    assert_close(bias.to_here().data, before.data - 1)


def test_recomputation_is_refused_after_a_parameter_has_moved():
    rref = rpc.remote(1, torch.nn.Parameter, (torch.ones(2),))
    optimizer = DistributedOptimizer(Counting, [rref])
    x = torch.ones(2, requires_grad=True)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, use, ("checkpoint", x, rref))
        step_down(optimizer, rref)
        with pytest.raises(RuntimeError, match="cannot be recomputed"):
            autograd.backward(context_id, [loss])

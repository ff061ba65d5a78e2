"""A GPU's tensors in calls, and its parameters in a DistributedOptimizer."""

import functools

import pytest
import torch
from torch.testing import assert_close

import costep.optim
from costep import UsageError, autograd, rpc
from tests.devices import DEVICE, faults
from tests.gpu.support import own_stream
from tests.rpc.workers import init, run_job

pytestmark = pytest.mark.skipif(not rpc.is_available(), reason="needs ZeroMQ")

FIRST = torch.device(DEVICE, 0)
LAST = torch.device(DEVICE, torch.accelerator.device_count() - 1)


def doubled(x):
    return str(x.device), x * 2


def make_weight():
    return torch.arange(12.0, device=LAST).cos().view(3, 4).requires_grad_()


def layer(weight, x):
    return (x.to(LAST) @ weight.local_value()).tanh()


def tensors_keep_their_devices():
    base = torch.randn(300, 400, device=LAST)
    for x in (base, base.t(), base[:, 3], base[:0], base.half(), base.cpu()):
        with own_stream():
            there, y = rpc.rpc_sync(1, doubled, (x + 0,))
            assert (there, y.stride()) == (str(x.device), (x + 0).stride())
            assert_close(y, x * 2)
            torch.accelerator.synchronize(LAST)  # in place of record_stream


def a_map_leads_there_and_back():
    x = torch.randn(5, device=FIRST, requires_grad=True)
    with autograd.context() as context_id:
        there, y = rpc.rpc_sync(2, doubled, (x,))
        assert (there, y.device) == ("cpu", FIRST)
        autograd.backward(context_id, [y.square().sum()])
        assert_close(autograd.get_gradients(context_id)[x], 8 * x)


def a_missing_device_fails_one_call():
    with pytest.raises(costep.CommError, match=f"bound for {DEVICE}:99"):
        rpc.rpc_sync(0, doubled, (torch.ones(1, device=FIRST),))


def an_owner_trains_on_its_gpu():
    remote, local = rpc.remote(1, make_weight), make_weight()
    ours = costep.optim.DistributedOptimizer(
        costep.optim.AdamW, [remote], lr=0.1, max_grad_norm=0.5
    )
    theirs = torch.optim.AdamW([local], lr=0.1)
    for _ in range(3):
        x = torch.randn(2, 3, device=FIRST)
        with autograd.context() as context_id:
            loss = rpc.rpc_sync(1, layer, (remote, x)).sum()
            autograd.backward(context_id, [loss])
            ours.step(context_id)
        theirs.zero_grad()
        (x.to(LAST) @ local).tanh().sum().backward()
        torch.nn.utils.clip_grad_norm_([local], 0.5)
        theirs.step()
    assert_close(remote.to_here(), local)
    saved = ours.state_dict()
    assert_close(
        saved["state"], theirs.state_dict()["state"], check_device=False
    )
    ours.load_state_dict(saved)


def another_stream_is_refused_in_backward():
    x = torch.ones(2, device=FIRST, requires_grad=True)
    with (
        autograd.context() as context_id,
        own_stream(),
        pytest.raises(UsageError, match="default stream"),
    ):
        autograd.backward(context_id, [x.sin().sum()])


def job(checks, rank, size):
    maps = {"worker2": {FIRST: "cpu"}, "worker0": {FIRST: f"{DEVICE}:99"}}
    init(rank, size, device_maps=maps if rank == 0 else None)
    for check in checks if rank == 0 else []:
        check()
    rpc.shutdown()
    return faults()


@pytest.mark.parametrize("isa", ["", "aten"])
def test_a_job_with_gpus(isa):
    checks = [
        tensors_keep_their_devices,
        a_map_leads_there_and_back,
        a_missing_device_fails_one_call,
        an_owner_trains_on_its_gpu,
        another_stream_is_refused_in_backward,
    ]
    seen = run_job(functools.partial(job, checks), 3, COSTEP_ISA=isa)
    assert seen == [[]] * 3

"""The GPU kernels against the CPU's, which tests/optim checks."""

import copy
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.devices import DEVICE, sim
from tests.gpu.support import needs_sim, never_waits, own_stream
from tests.optim.rules import BY_NAME, RULES, set_grads, snapshot
from tests.support import run

DENSE = [rule for rule in RULES if rule.name != "SparseAdam"]
ADAMW = BY_NAME["AdamW"]
FORMATS = [
    (torch.float32, False),
    (torch.float64, False),
    (torch.complex64, False),
    (torch.bfloat16, False),
    (torch.float16, False),
    (torch.bfloat16, True),
    (torch.float16, True),
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Twins:
    """One optimizer on the GPU and one on the CPU, with equal parameters."""

    def __init__(
        self, rule, dtype=torch.float32, sizes=(8195, 0, 5), **options
    ):
        whole = torch.randn(sum(sizes), dtype=dtype)
        # The later parameters start where no access of 16 bytes can.
        self.params = [part.detach() for part in whole.split(sizes)]
        self.on_cpu = [param.cpu() for param in self.params]
        self.gpu = rule.ours(self.params, **options)
        self.cpu = rule.ours(self.on_cpu, **options)

    def draw(self, scale=1.0, overflow=False):
        grads = [scale * torch.randn_like(param) for param in self.params]
        if overflow:
            grads[0][77] = float("inf")
        set_grads(self.params, grads)
        set_grads(self.on_cpu, [grad.cpu() for grad in grads])

    def step(self):
        self.gpu.step()
        self.cpu.step()

    def assert_close(self, **tolerances):
        assert_close(
            snapshot(self.gpu),
            snapshot(self.cpu),
            check_device=False,
            **tolerances,
        )


@pytest.mark.parametrize("rule", DENSE, ids=str)
def test_every_format_has_the_bits_of_the_cpu(rule):
    for dtype, master in FORMATS:
        twins = Twins(rule, dtype, master_weights=master, maximize=master)
        for step in range(7):
            twins.draw()
            if step == 1:  # from here on the step counts differ
                twins.params[0].grad = twins.on_cpu[0].grad = None
            if step == 3:  # an assignment wins over the master copy
                twins.params[0][::3] = twins.on_cpu[0][::3] = 0.5
            twins.step()
        twins.assert_close(rtol=0, atol=0, equal_nan=True)


@needs_sim
def test_the_kernels_are_the_default_and_take_many_tensors(monkeypatch):
    for isa, launches in (("aten", 0), ("", 2)):
        monkeypatch.setenv("COSTEP_ISA", isa)
        twins = Twins(ADAMW, sizes=[3] * 257)
        for _ in range(2):  # the first may check the kernels
            twins.draw()
            before = sim.launch_count()
            twins.step()
        assert sim.launch_count() - before == launches
        twins.assert_close()


@needs_sim
def test_kernels_that_fail_their_check_are_not_used():
    program = """
from tests.gpu.test_kernels import *
sim.break_kernels()
with torch.device("sim"):
    for _ in range(2):
        twins = Twins(ADAMW, max_grad_norm=1.0)
        twins.draw()
        twins.step()
        twins.assert_close()
"""
    result = run(sys.executable, "-c", program)
    assert (result.returncode, result.stderr) == (
        0,
        "costep: the kernels of AdamW for Float on sim:0 are not used, since "
        "their results differ from the CPU's\n",
    )


def test_a_step_follows_the_current_stream():
    twins = Twins(ADAMW, max_grad_norm=1.0)
    for _ in range(2):
        with own_stream():
            twins.draw()
            twins.step()
            twins.assert_close()


def test_clipping_never_waits_for_the_gpu():
    twins = Twins(ADAMW, sizes=(70_001, 9), max_grad_norm=2.0)
    for scale in (1.0, 1e-4):
        twins.draw(scale)
        with never_waits():
            twins.step()
        assert twins.gpu.grad_norm == pytest.approx(twins.cpu.grad_norm)
    twins.assert_close()


def test_one_norm_spans_devices_and_layouts():
    last = torch.device(DEVICE, torch.accelerator.device_count() - 1)
    params = [
        torch.randn(9),
        torch.randn(9, 2)[:, 0],
        torch.randn(9, device=last),
        torch.randn(9, device="cpu"),
    ]
    copies = [param.to("cpu", copy=True) for param in params]
    grads = [torch.randn_like(param) for param in params]
    mixed, alone = (ADAMW.ours(p, max_grad_norm=1.0) for p in (params, copies))
    mixed.apply_gradients(grads)
    alone.apply_gradients([grad.cpu() for grad in grads])
    assert mixed.grad_norm == pytest.approx(alone.grad_norm)
    assert_close(snapshot(mixed), snapshot(alone), check_device=False)


@pytest.mark.parametrize("name", ["AdamW", "NAdam", "SGD"])
@pytest.mark.parametrize("look", [None, snapshot, copy.deepcopy])
def test_the_gpu_unscales_and_skips_without_the_host(name, look):
    twins = Twins(
        BY_NAME[name], torch.float16, master_weights=True, max_grad_norm=9.0
    )
    scaler = torch.amp.GradScaler(DEVICE, init_scale=64.0)
    scaler.scale(torch.ones(()))
    for step, overflow in enumerate([True, False, True, True, False, True]):
        scale = scaler.get_scale()
        twins.draw(scale, overflow)
        if step < 2:  # until there is state, a step needs its own verdict
            scaler.step(twins.gpu)
        else:
            with never_waits():
                scaler.step(twins.gpu)
        scaler.update()
        if not overflow:
            twins.cpu.grad_scale = torch.tensor(scale, device="cpu")
            twins.cpu.step()
        if look is copy.deepcopy:
            assert_close(
                snapshot(look(twins.gpu)),
                snapshot(twins.cpu),
                check_device=False,
            )
        elif look:
            twins.assert_close()
    twins.assert_close()
    assert scaler.get_scale() == 4

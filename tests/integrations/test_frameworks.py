"""The integrations, against the frameworks' own classes."""

import sys
import warnings

import pytest
import torch
from torch.testing import assert_close

import costep
from costep.integrations import DiLoCo
from costep.integrations._shared import Pairing, become_twin
from tests.support import free_port, run

FRAMEWORKS = ["accelerate", "lightning", "transformers"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_one_import_gives_the_stock_results(framework, tmp_path):
    pytest.importorskip(framework)
    result = run(
        *("costep-run", "-n", 2, sys.executable, "-m"),
        *("tests.integrations.programs", framework, tmp_path),
        timeout=280,
        GLOO_SOCKET_IFNAME="lo",
        TORCHELASTIC_RUN_ID="tells Lightning that the ranks are running",
        GROUP_RANK=0,
        SECOND_PORT=free_port(),
    )
    assert result.stdout.count("compared") == 2, result.stderr[-6000:]


def test_a_missing_framework_is_named():
    program = f"""
import importlib, sys
for name in {FRAMEWORKS}:
    sys.modules[name] = None
    try:
        importlib.import_module("costep.integrations." + name)
    except ImportError as error:
        print(error)
"""
    lines = run(sys.executable, "-c", program).stdout.splitlines()
    for name, line in zip(FRAMEWORKS, lines, strict=True):
        assert line.endswith(f'pip install "costep[{name}]"')


def test_a_bad_local_sgd_is_refused_at_once():
    with pytest.raises(TypeError, match="fragment"):
        DiLoCo(10, fragment=2)
    with pytest.raises(TypeError, match="PostLocalSGD or a DiLoCo"):
        Pairing(8)


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_twin_keeps_the_state_the_scheduler_and_the_hooks(options):
    def train(converts):
        weight, steps = torch.arange(3.0), []
        optimizer = torch.optim.AdamW([weight], lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_post_hook(lambda *_: steps.append(1))
        for step in range(4):
            if converts == step:
                become_twin(optimizer)
                assert type(optimizer) is costep.optim.AdamW
            weight.grad = weight.sin() + step
            optimizer.step()
            scheduler.step()
        return weight, steps

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in (0, 2):
            assert_close(train(step), train(None))


def test_an_optimizer_without_a_twin_stays():
    class Own(torch.optim.SGD):
        pass

    for optimizer in (
        Own([torch.ones(1)]),
        torch.optim.Adam([torch.ones(1)], capturable=True),
    ):
        kind = type(optimizer)
        become_twin(optimizer)
        assert type(optimizer) is kind


def test_accelerates_wrapped_optimizer_can_be_fused_and_saved(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    accelerator = accelerate.Accelerator(cpu=True)

    def work(rank):
        model = costep.DistributedDataParallel(torch.nn.Linear(2, 2))
        inner = costep.optim.AdamW(model.parameters())
        optimizer = accelerator.prepare_optimizer(inner)
        model.fuse_optimizer(optimizer)
        costep.checkpoint.save({"optimizer": optimizer}, tmp_path)
        costep.checkpoint.load({"optimizer": inner}, tmp_path)
        return model._replica.reducer.fused == [inner]

    assert costep.spawn(work, 2, threads=True) == [True, True]

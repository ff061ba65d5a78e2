"""Local SGD under torch.distributed.checkpoint."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)

import costep
from costep.averaging import DiLoCoAverager
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import (
    assert_identical,
    make_model,
    on_ranks,
    train,
)


def start(inner):
    model = make_model()
    averager = DiLoCoAverager(3, delay=1)
    optimizer = inner(model.parameters(), lr=0.05)
    return model, PostLocalSGDOptimizer(optimizer, averager)


def state_of(run, options=None):
    names = ("model_state_dict", "optim_state_dict")
    return dict(zip(names, get_state_dict(*run, options=options), strict=True))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("stop", [0, 3, 7])
@pytest.mark.parametrize(
    "inner", [costep.optim.SGD, torch.optim.SGD, costep.optim.AdamW]
)
def test_saving_changes_nothing_and_resuming_is_exact(inner, stop, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)

    def work(rank):
        expected = train(*start(inner), range(12))[stop:]
        run, resumed = start(inner), start(inner)
        if stop:
            train(*run, range(stop))
        run[1].zero_grad()
        saved = copy.deepcopy(state_of(run, options))
        set_state_dict(*resumed, **saved, options=options)
        assert_identical(train(*run, range(stop, 12)), expected)
        assert_identical(train(*resumed, range(stop, 12)), expected)

    on_ranks(2, work)


def resume_from_files(folder, rank):
    run, resumed = start(costep.optim.AdamW), start(costep.optim.AdamW)
    train(*run, range(7))
    dcp.save({f"rank {rank}": state_of(run)}, checkpoint_id=folder)
    loaded = {f"rank {rank}": state_of(resumed)}
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*resumed, **loaded[f"rank {rank}"])
    assert_identical(*(train(*each, range(7, 12)) for each in (resumed, run)))


def test_a_new_optimizer_loads_all_from_files(tmp_path):
    costep.spawn(partial(resume_from_files, tmp_path), 2)

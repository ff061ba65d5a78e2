"""The device that COSTEP_TEST_DEVICE names: cpu, cuda, or the simulated sim."""

import importlib.util
import os
import shutil
import types
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from costep import _backend, _groups

DEVICE = os.environ.get("COSTEP_TEST_DEVICE", "cpu")

# An older torch.optim counts its steps on the default device.
PEER_COUNTS_ON_CPU = DEVICE == "cpu" or torch.__version__ >= "2.14"


def _load_sim():
    """Adds the GPUs of tests/gpu/sim to PyTorch."""
    path = Path(shutil.which("costep-run")).parents[1] / "libcostep_sim.so"
    spec = importlib.util.spec_from_file_location("costep_sim", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    face = types.ModuleType("torch.sim")
    face.is_available = face.is_initialized = lambda: True
    face._is_in_bad_fork = lambda: False
    face.manual_seed_all = lambda seed: (
        None
    )  # it draws from the CPU's generator
    face.device = lambda device: torch.accelerator.device_index(
        getattr(device, "index", device)
    )
    face.device_count = lambda: 2
    face.current_device = torch.accelerator.current_device_index
    face.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", face)
    _backend.register()  # for the new device too
    _groups.new_nccl = lambda *arguments: module.new_nccl(*arguments[:3])
    dist.Backend.register_backend(
        "simulated", _groups.new_nccl, devices=["sim"]
    )
    return module


sim = _load_sim() if DEVICE == "sim" else None


def add_nccl(group):
    """Makes a group of "costep" what "cpu:costep,cuda:nccl" would be."""
    store = dist.PrefixStore("nccl", group.get_group_store())
    place = group.rank(), group.size()
    group._register_backend(
        torch.device(DEVICE),
        dist.ProcessGroup.BackendType.NCCL,
        _groups.new_nccl(store, *place, timedelta(minutes=1)),
    )
    return group


def has_a_gpu_for_each(ranks):
    """Whether NCCL can serve that many. The simulated one lets ranks share."""
    return bool(sim) or ranks <= torch.accelerator.device_count()


def as_rank(function, rank):
    """Calls `function(rank)` with tensors on the rank's GPU by default."""
    with_nccl = "COSTEP_TEST_NCCL" in os.environ
    index = rank if with_nccl and not sim else 0
    torch.accelerator.set_device_index(index)
    if with_nccl:
        add_nccl(dist.group.WORLD)
    with torch.device(DEVICE, index):
        return function(rank)


def faults():
    """The races between streams that the simulated GPU has seen."""
    return sim.take_faults() if sim else []

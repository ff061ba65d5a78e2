"""Sharded DTensor parameters, whose local shards the kernels update."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing import assert_close

from tests.optim.rules import RULES, set_grads


def rank_main(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    for rule in RULES:
        if rule.name == "SparseAdam":
            continue
        whole = torch.randn(5, 3)
        sharded = distribute_tensor(whole.clone(), mesh, [Shard(0)])
        ours = rule.ours([sharded], max_grad_norm=1.0)
        theirs = rule.theirs([whole])
        for _ in range(3):
            grad = torch.randn(5, 3)
            ours.apply_gradients([distribute_tensor(grad, mesh, [Shard(0)])])
            set_grads([whole], [grad])
            torch.nn.utils.clip_grad_norm_(whole, 1.0)
            theirs.step()
            ours.load_state_dict(ours.state_dict())
        assert_close(sharded.full_tensor(), whole)
    dist.destroy_process_group()


def test_shards_are_clipped_by_the_whole_norm(
    tmp_path, monkeypatch, pytestconfig
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)

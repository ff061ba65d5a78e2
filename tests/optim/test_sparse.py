import pytest
import torch
from torch.testing import assert_close

import costep.optim
from tests.devices import DEVICE
from tests.optim.rules import clones_of, set_grads

pytestmark = [
    pytest.mark.usefixtures("device"),
    pytest.mark.skipif(
        DEVICE == "sim", reason="that GPU has no sparse tensors"
    ),
]

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
    ("SparseAdam", {"betas": (0.8, 0.9), "maximize": True}),
]


def sparse_gradient(shape, sparse_dim, count):
    """An uncoalesced gradient, with repeated indices."""
    indices = [torch.randint(size, (count,)) for size in shape[:sparse_dim]]
    values = torch.randn(count, *shape[sparse_dim:], dtype=torch.float64)
    return torch.sparse_coo_tensor(
        torch.stack(indices), values, shape, check_invariants=True
    )


@pytest.mark.parametrize("sparse_dim", [1, 2])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_follows_torch(name, options, sparse_dim, isa):
    ours = [torch.randn(4, 9, dtype=torch.float64).t()]
    theirs = clones_of(ours)
    optimizer = getattr(costep.optim, name)(ours, lr=0.1, **options)
    peer = getattr(torch.optim, name)(theirs, lr=0.1, **options)
    for count in (6, 0, 12, 3):
        grad = sparse_gradient(ours[0].shape, sparse_dim, count)
        optimizer.apply_gradients([grad])
        set_grads(theirs, [grad])
        peer.step()
        assert_close(ours, theirs)
    # PyTorch's momentum buffer is sparse here.
    optimizer.load_state_dict(peer.state_dict())
    optimizer.apply_gradients([grad])
    peer.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam"])
def test_a_step_allocates_only_for_the_rows_touched(name):
    table = torch.nn.Embedding(50_000, 16, sparse=True)
    optimizer = getattr(costep.optim, name)(table.parameters())
    table(torch.tensor([3, 7, 3])).square().sum().backward()
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 4096


def test_the_wrong_kind_of_gradient_is_refused():
    param = torch.randn(3, 2)
    with pytest.raises(RuntimeError, match="Adam does not support sparse"):
        costep.optim.Adam([param]).apply_gradients([param.to_sparse()])
    with pytest.raises(RuntimeError, match="only sparse gradients"):
        costep.optim.SparseAdam([param]).apply_gradients([param.clone()])


def test_an_index_out_of_range_changes_nothing():
    params = [torch.ones(3), torch.ones(3)]
    grads = [
        torch.sparse_coo_tensor([[row]], [1.0], (3,), check_invariants=False)
        for row in (1, 3)
    ]
    with pytest.raises(ValueError, match="index outside"):
        costep.optim.SGD(params).apply_gradients(grads)
    assert params[0].tolist() == [1, 1, 1]

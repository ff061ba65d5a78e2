"""Without kernels, a rule runs in ATen over whole lists of tensors."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.optim.rules import BY_NAME, RULES, set_grads, snapshot

DENSE = [rule for rule in RULES if rule.name != "SparseAdam"]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count, self.largest = 0, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.count += 1
        if torch.is_tensor(result):
            self.largest = max(self.largest, result.numel())
        return result


def second_step(rule, sizes, **options):
    """The state after it, and its operations."""
    torch.manual_seed(0)
    params = [torch.randn(size) for size in sizes]
    optimizer = rule.ours(params, **options)
    for _ in range(2):
        set_grads(params, [torch.randn_like(param) for param in params])
        with Recording() as operations:
            optimizer.step()
    return snapshot(optimizer), operations


@pytest.mark.parametrize("rule", DENSE, ids=str)
def test_the_operations_do_not_grow_with_the_tensors(rule, monkeypatch):
    sizes = [(3, 5), (0,), (), (7,)]
    expected, _ = second_step(rule, sizes * 100, max_grad_norm=1.0)
    monkeypatch.setenv("COSTEP_ISA", "aten")
    _, few = second_step(rule, sizes, max_grad_norm=1.0)
    actual, many = second_step(rule, sizes * 100, max_grad_norm=1.0)
    assert 0 < many.count == few.count < 60
    assert_close(actual, expected)


def test_temporaries_are_bounded(monkeypatch):
    sizes = [(5_000_001,), *[(900_000,)] * 6]
    expected, _ = second_step(BY_NAME["AdamW"], sizes)
    monkeypatch.setenv("COSTEP_ISA", "aten")
    actual, operations = second_step(BY_NAME["AdamW"], sizes)
    assert operations.largest == 2**22
    assert_close(actual, expected)

import pickle
import threading
import weakref

import pytest
import torch

from costep import CommError, UsageError, rpc
from tests.rpc.workers import eventually

pytestmark = pytest.mark.usefixtures("job")

alive = weakref.WeakSet()
kept = []


class Counter:
    def __init__(self, count=0):
        self.count = count
        alive.add(self)

    def add(self, amount, times=1):
        self.count += amount * times
        return self.count


def count_alive():
    return len(alive)


def keep(rref):
    kept.append(rref)


def give_back():
    return kept.pop()


def own(count):
    return {"nested": [rpc.RRef(Counter(count))]}


def test_the_owner_has_the_value_itself():
    value = torch.ones(2)
    rref = rpc.RRef[torch.Tensor](value)
    assert rref.is_owner() and rref.confirmed_by_owner()
    assert rref.owner() == rpc.get_worker_info()
    assert rref.local_value() is value and rref.to_here() is value
    rpc.rpc_sync(1, keep, (rref,))
    assert rpc.rpc_sync(1, give_back).local_value() is value


def test_others_have_a_reference():
    rref = rpc.remote("worker1", Counter, (5,))
    assert not rref.is_owner() and rref.owner_name() == "worker1"
    assert rref.to_here().count == 5
    assert eventually(rref.confirmed_by_owner)
    with pytest.raises(UsageError, match=r"'worker1'.*to_here"):
        rref.local_value()
    with pytest.raises(UsageError, match="only as part of an RPC"):
        pickle.dumps(rref)


@pytest.mark.parametrize("owner", [0, 1])
def test_proxies(owner):
    rref = rpc.remote(owner, Counter)
    assert rref.rpc_sync().add(1) == 1
    assert rref.rpc_async().add(2, times=3).wait() == 7
    result = rref.remote().add(3)
    assert result.owner().id == owner and result.to_here() == 10
    with pytest.raises(AttributeError, match="subtract"):
        rref.rpc_sync().subtract(1)


def test_the_value_is_freed_when_the_last_holder_lets_go():
    rref = rpc.rpc_sync(1, own, (3,))["nested"][0]
    rpc.rpc_sync(2, rpc.rpc_sync, (3, keep, (rref,)))
    del rref
    assert eventually(lambda: not any(rpc.statistics()))
    assert rpc.rpc_sync(1, count_alive) == 1
    assert rpc.rpc_sync(1, rpc.statistics).owned_references == 1
    assert rpc.rpc_sync(3, rpc.statistics).borrowed_references == 1
    assert rpc.rpc_sync(3, give_back).rpc_sync().add(1) == 4
    assert eventually(lambda: rpc.rpc_sync(1, count_alive) == 0)


def test_a_value_that_holds_references_frees_them_in_turn():
    rref = rpc.remote(1, Counter)
    for hop in range(12):
        rref = rpc.remote(hop % 4, list, ([rref],))
    for _ in range(12):
        (rref,) = rref.to_here()
    assert rref.rpc_sync().add(2) == 2


def test_each_proxy_raises_for_a_method_that_the_value_lacks():
    rref = rpc.remote(1, Counter)
    for call in (
        lambda: rref.remote().subtract(1),
        lambda: rref.rpc_sync().subtract(1),
        lambda: rref.rpc_async().subtract(1).wait(),
    ):
        with pytest.raises(AttributeError, match="'subtract'"):
            call()


def test_a_called_function_finds_its_references_confirmed():
    for _ in range(50):
        rref = rpc.remote(2, Counter)
        assert rpc.rpc_sync(1, rpc.RRef.confirmed_by_owner, (rref,))


def test_a_timeout_on_a_reference_that_is_still_being_built():
    event = rpc.remote(1, threading.Event)
    with pytest.raises(CommError, match=r"remote\(\).*0\.1 s"):
        event.remote(timeout=0.1).wait().to_here()
    with pytest.raises(CommError, match=r"to_here\(\).*0\.1 s"):
        event.remote().wait().to_here(timeout=0.1)
    event.rpc_sync().set()

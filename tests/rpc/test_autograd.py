import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from costep import UsageError, autograd, rpc

pytestmark = pytest.mark.usefixtures("job")


def leaf(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).double().requires_grad_()


def gradient_of(rref, context_id):
    return autograd.get_gradients(context_id).get(rref.local_value())


def remote_gradient(rref, context_id):
    return rpc.rpc_sync(rref.owner(), gradient_of, (rref, context_id))


def block(weights, pool, seed, depth):
    """A random graph. It stays in this process if `weights` are tensors."""
    chance = random.Random(seed)
    is_local = isinstance(weights[0], torch.Tensor)
    weight = chance.choice(weights)
    pool = [*pool, weight if is_local else weight.to_here()]
    for _ in range(5):
        a, b = chance.choices(pool, k=2)
        to, how = chance.randrange(4), chance.randrange(5 if depth else 2)
        args = weights, [a, b], chance.random(), depth - 1
        if how < 2:
            pool.append((a * b).tanh() if how else a + b.sin())
        elif is_local:
            pool += block(*args)
        elif how == 2:
            pool += rpc.rpc_sync(to, block, args)
        elif how == 3:
            pool += rpc.rpc_async(to, block, args).wait()
        else:
            pool += rpc.remote(to, block, args).to_here()
    return [pool[-1], chance.choice(pool)]


def check_random_graph(seed, rrefs):
    weights = [leaf(3, seed=rank) for rank in range(4)]
    x = leaf(3, seed=9)
    with autograd.context() as context_id:
        loss = block(rrefs, [x], seed, 2)[0].sum()
        autograd.backward(context_id, [loss])
        assert x.grad is None
        block(weights, [x], seed, 2)[0].sum().backward()
        assert_close(autograd.get_gradients(context_id).get(x), x.grad)
        for rref, weight in zip(rrefs, weights, strict=True):
            assert_close(remote_gradient(rref, context_id), weight.grad)


def test_concurrent_random_graphs_match_local_autograd():
    rrefs = [rpc.remote(rank, leaf, (3,), {"seed": rank}) for rank in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_random_graph, range(40), [rrefs] * 40))


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        raise ZeroDivisionError("poisoned")


def poison(x):
    return Poison.apply(x)


def good_and_bad(x):
    return x * 3, poison(x)


def test_unused_results_are_left_alone():
    x = leaf(2)
    with autograd.context() as context_id:
        rpc.rpc_sync(2, poison, (x,))
        good, _ = rpc.rpc_sync(1, good_and_bad, (x,))
        autograd.backward(context_id, [good.sum()])
        assert autograd.get_gradients(context_id)[x].tolist() == [3, 3]


def failing_hook(x):
    y = x * 1
    y.register_hook(lambda grad: 1 / 0)
    return y


@pytest.mark.parametrize("function", [poison, failing_hook])
@pytest.mark.parametrize("route", [(), (1,), (1, 2), (1, 0)])
def test_an_error_anywhere_fails_the_pass_and_no_other(function, route):
    x = leaf(2)
    call = function, (x,)
    for worker in reversed(route):
        call = rpc.rpc_sync, (worker, *call)
    with autograd.context() as context_id:
        with pytest.raises(ZeroDivisionError):
            autograd.backward(context_id, [call[0](*call[1]).sum()])
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.sum, (x,))])
        assert autograd.get_gradients(context_id)[x].tolist() == [1, 1]


def there_and_back(x):
    return rpc.rpc_sync(0, torch.mul, (x, 2)) + x


def test_hooks_run_once_and_change_the_gradient():
    x, calls = leaf(2), []

    def tenfold(name):
        return lambda grad: (calls.append(name), grad * 10)[1]

    x.register_hook(tenfold("leaf"))
    with autograd.context() as context_id:
        trunk = x * 1
        trunk.register_hook(tenfold("trunk"))
        trunk.grad_fn.register_prehook(lambda _: calls.append("pre"))
        trunk.grad_fn.register_hook(lambda *_: calls.append("post"))
        trunk.retain_grad()
        first = rpc.rpc_sync(1, there_and_back, (trunk,))
        first.register_hook(tenfold("received"))
        second = rpc.rpc_sync(2, torch.neg, (trunk,))
        autograd.backward(context_id, [(first + second + trunk).sum()])
        assert calls == ["received", "trunk", "pre", "post", "leaf"]
        assert trunk.grad.tolist() == [300, 300]
        assert autograd.get_gradients(context_id)[x].tolist() == [3000, 3000]


@rpc.functions.async_execution
def square_elsewhere(x):
    return rpc.rpc_async(2, torch.square, (x,)).then(
        lambda done: rpc.rpc_sync(3, torch.neg, (done.value(),))
    )


def test_gradients_flow_through_futures_containers_and_in_place_operations():
    x = torch.nn.Parameter(leaf(2).detach())
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, square_elsewhere, (x,))
        z = rpc.rpc_sync(1, dict, kwargs={"a": [y, x.detach()]})["a"]
        assert not z[1].requires_grad
        result = rpc.rpc_sync(2, torch.Tensor.mul_, (z[0], 2))
        autograd.backward(context_id, [result.sum()])
        assert_close(autograd.get_gradients(context_id)[x], -4 * x)


def test_grad_mode_is_as_in_local_code():
    x = leaf(2)
    with autograd.context() as context_id:
        with torch.no_grad():
            y = rpc.rpc_sync(1, torch.sin, (x,))
        assert not y.requires_grad
        with pytest.raises(UsageError, match="does not require grad"):
            autograd.backward(context_id, [y.sum()])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_gradients_and_sparse_tensors():
    table, ids = rpc.remote(1, leaf, (5, 2)), torch.tensor([1, 3, 1])
    sparse = torch.eye(3).double().to_sparse().requires_grad_()
    with autograd.context() as context_id:
        rows = torch.embedding(table.to_here(), ids, sparse=True)
        total = rpc.rpc_sync(2, torch.sparse.sum, (sparse,))
        autograd.backward(context_id, [rows.sum(), total])
        gradient = remote_gradient(table, context_id)
        assert gradient.is_sparse
        assert gradient.to_dense()[:, 0].tolist() == [0, 2, 0, 1, 0]
        got = autograd.get_gradients(context_id)[sparse]
        assert_close(got.to_dense(), torch.eye(3).double())


def test_passes_accumulate_and_need_retain_graph():
    x = leaf(2)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, torch.square, (x,)).sum()
        autograd.backward(context_id, [loss], retain_graph=True)
        autograd.backward(context_id, [loss])
        assert_close(autograd.get_gradients(context_id)[x], 4 * x)
        with pytest.raises(RuntimeError, match="second time"):
            autograd.backward(context_id, [loss])


def test_gradients_do_not_share_memory():
    a, b, c = leaf(4), leaf(4), leaf(2, 2)
    with autograd.context() as context_id:
        autograd.backward(context_id, [(a + b + c.view(4)).square().sum()])
        gradients = autograd.get_gradients(context_id).values()
        assert len({gradient.data_ptr() for gradient in gradients}) == 3


def test_the_id_names_the_context_and_not_the_thread():
    x = leaf(2)
    with autograd.context() as outer:
        loss = rpc.rpc_sync(1, torch.sum, (x,))
        with autograd.context() as inner, ThreadPoolExecutor(1) as thread:
            thread.submit(autograd.backward, outer, [loss], True).result()
            autograd.backward(outer, [loss])
            assert autograd.get_gradients(inner) == {}
            with pytest.raises(UsageError, match=f"context {outer}.*{inner}"):
                autograd.backward(inner, [loss])
        assert autograd.get_gradients(outer)[x].tolist() == [2, 2]
    for unknown in (outer, -1):
        with pytest.raises(UsageError, match=f"context with id {unknown}"):
            autograd.backward(unknown, [loss])
        with pytest.raises(UsageError, match=f"context with id {unknown}"):
            autograd.get_gradients(unknown)


def test_mistakes_are_named():
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, torch.sin, (leaf(2),))
        with pytest.raises(UsageError, match=r"shape \[2\]"):
            autograd.backward(context_id, [y])
        with pytest.raises(UsageError, match="at least one root"):
            autograd.backward(context_id, [])
        with pytest.raises(RuntimeError, match="another worker"):
            y.sum().backward()


class Returns(torch.autograd.Function):
    """Gives each input the gradient that `make` makes, and notes its place."""

    @staticmethod
    def forward(ctx, make, places, *inputs):
        ctx.arguments = make, places, len(inputs)
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        make, places, count = ctx.arguments
        gradient = make()
        places.append(values_of(gradient).data_ptr())
        return None, None, *[gradient] * count


def values_of(tensor):
    return tensor._values() if tensor.is_sparse else tensor


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_gradient_is_copied_only_if_it_is_shared(sparse, count):
    def make():
        gradient = torch.arange(6.0, dtype=torch.double)
        return gradient.to_sparse() if sparse else gradient

    leaves, made = [leaf(6) for _ in range(count)], []
    with autograd.context() as context_id:
        autograd.backward(context_id, [Returns.apply(make, made, *leaves)])
        gradients = list(autograd.get_gradients(context_id).values())
    assert_close(gradients, [make()] * count)
    places = {values_of(gradient).data_ptr() for gradient in gradients}
    assert len(places) == count
    assert (made[0] in places) == (count == 1)


def test_the_hooks_of_a_leafs_accumulator_run():
    x, seen = leaf(3), []
    accumulator = torch.autograd.graph.get_gradient_edge(x).node
    for name in "ab":
        accumulator.register_hook(
            lambda _, grads, name=name: seen.append((name, grads[0].tolist()))
        )
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.dot, (x, x))])
        assert_close(autograd.get_gradients(context_id)[x], 2 * x)
    assert seen == [(name, (2 * x).tolist()) for name in "ab"]


@pytest.mark.parametrize("mode", ["all", "any"])
def test_a_hook_on_several_tensors_runs_once_a_pass(mode):
    def seen_in(call, backward):
        near, far, unused, seen = leaf(2), leaf(2, seed=1), leaf(2) * 1, []
        watched = near * 2, far * 3, unused
        torch.autograd.graph.register_multi_grad_hook(
            watched, seen.append, mode=mode
        )
        loss = watched[0].square().sum() + call(torch.square, watched[1]).sum()
        backward(loss)
        return seen

    expected = seen_in(lambda f, x: f(x), torch.Tensor.backward)
    with autograd.context() as context_id:
        seen = seen_in(
            lambda f, x: rpc.rpc_sync(1, f, (x,)),
            lambda loss: autograd.backward(context_id, [loss]),
        )
    assert len(seen) == 1
    if mode == "all":
        assert_close(seen, expected)


def test_what_would_be_silently_skipped_is_refused():
    group = dist.ProcessGroup(dist.HashStore(), 0, 1)
    reduced, stepped = leaf(2), leaf(2)
    # What PyTorch's data parallel attaches to its parameters.
    _reducer = dist.Reducer([reduced], [[0]], [1 << 20], group)
    stepped.register_post_accumulate_grad_hook(lambda _: None)
    with autograd.context() as context_id:
        for x in (reduced, stepped):
            with pytest.raises(UsageError, match="data parallel"):
                autograd.backward(context_id, [x.sum()])
        with pytest.raises(UsageError, match="TwoTensor cannot carry"):
            wrapper = TwoTensor(torch.ones(1), torch.ones(1)).requires_grad_()
            rpc.rpc_sync(1, torch.sum, (wrapper,))


def test_anomaly_detection_and_hooks_on_a_received_node():
    x = leaf(2)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, torch.sum, (x,))
        y.grad_fn.register_prehook(lambda grads: (grads[0] * 5,))
        autograd.backward(context_id, [y])
        assert autograd.get_gradients(context_id)[x].tolist() == [5, 5]
        detect = torch.autograd.set_detect_anomaly(True)
        with detect, pytest.raises(RuntimeError, match="SqrtBackward0 has NaN"):
            autograd.backward(context_id, [(-x.abs()).sqrt().sum()])


def test_backward_from_a_reference():
    x = leaf(2)
    with autograd.context() as context_id:
        for owner in (0, 1):
            rpc.remote(owner, torch.dot, (x, x)).backward(context_id)
        assert_close(autograd.get_gradients(context_id)[x], 4 * x)
    rpc.RRef(x.sum()).backward()
    assert x.grad.tolist() == [1, 1]
    with pytest.raises(UsageError, match="dist_autograd_ctx_id"):
        rpc.remote(1, leaf).backward()


def checkpointed(x, reentrant, runs):
    def body(x):
        runs.local_value().append(1)
        return x.sin().exp().square()

    return checkpoint(body, x, use_reentrant=reentrant)


def test_checkpointing_recomputes_once_or_is_refused():
    x, runs = leaf(2), rpc.remote(1, list)
    with autograd.context() as context_id:
        y = rpc.rpc_sync(1, checkpointed, (x, False, runs))
        autograd.backward(context_id, [y.sum()])
        x.sin().exp().square().sum().backward()
        assert_close(autograd.get_gradients(context_id)[x], x.grad)
        assert len(runs.to_here()) == 2
        y = rpc.rpc_sync(1, checkpointed, (x, True, runs))
        with pytest.raises(UsageError, match="use_reentrant=False"):
            autograd.backward(context_id, [y.sum()])

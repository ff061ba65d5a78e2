"""The Python face of the differentiable collectives, eager and compiled."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import costep
from costep import functional as F
from tests.comm.jobs import on_ranks
from tests.support import run

SPLITS = [[1, 3], [0, 4]]  # by sender


def traceable(x, rank, group):
    received = [SPLITS[0][rank], SPLITS[1][rank]]
    return [
        F.all_reduce(x, dist.ReduceOp.AVG, group),
        F.all_gather_single(x, 1, group),
        torch.stack(F.all_gather(x, group)),
        F.reduce_scatter_single(x, "avg", -1, group),
        F.reduce_scatter(x.chunk(2), "sum", group),
        F.all_to_all_single(x, received, SPLITS[rank], group),
        torch.cat(F.all_to_all(x.chunk(2), group)),
    ]


def traceable_alone(xs, rank):
    return [
        xs.mean(0),
        torch.cat(xs.unbind(), 1),
        xs,
        xs.mean(0).chunk(2, -1)[rank],
        xs.sum(0).chunk(2)[rank],
        torch.cat([xs[r].split(SPLITS[r])[rank] for r in range(2)]),
        xs.chunk(2, 1)[rank].flatten(0, 1),
    ]


def rooted(x, rank, group):
    return [
        F.broadcast(x, 1, group),
        F.reduce(x, 1, "max", group),
        torch.stack(F.gather(x, 1, group)),
        F.scatter(x.chunk(2) if rank == 1 else None, 1, group),
    ]


def rooted_alone(xs, rank):
    return [xs[1], xs.amax(0) * rank, xs * rank, xs[1].chunk(2)[rank]]


def loss_of(outputs, rank):
    return sum((y + rank + i).sin().sum() for i, y in enumerate(outputs))


def check(distributed, alone, group):
    rank = dist.get_rank(group)
    xs = (
        torch.arange(48.0, dtype=torch.double)
        .cos()
        .view(2, 4, 6)
        .requires_grad_()
    )
    sum(loss_of(alone(xs, r), r) for r in range(2)).backward()
    x = xs[rank].detach().requires_grad_()
    outputs = distributed(x, rank, group)
    loss_of(outputs, rank).backward()
    assert_close(outputs, alone(xs, rank))
    assert_close(x.grad, xs.grad[rank])


@pytest.mark.parametrize("backend", ["costep", "gloo"])
def test_gradients_equal_one_process_in_a_subgroup(backend):
    def member(rank):
        group = dist.new_group([1, 2], backend=backend)
        if rank == 0:
            with pytest.raises(costep.UsageError, match="not a member"):
                F.all_reduce(torch.ones(1), group=group)
        else:
            check(traceable, traceable_alone, group)
            check(rooted, rooted_alone, group)

    costep.spawn(member, 3, threads=True)


def replicated(x):
    return F.all_reduce(x, loss="replicated").square().sum()


def compiled(rank):
    # aot_eager traces forward and backward, and needs no C++ compiler.
    options = {"fullgraph": True, "backend": "aot_eager"}
    for group in (None, dist.new_group([0, 1])):
        check(torch.compile(traceable, **options), traceable_alone, group)
    for function in (replicated, torch.compile(replicated, **options)):
        x = torch.tensor([rank + 1.0], requires_grad=True)
        function(x).backward()
        assert x.grad.item() == 2 * 3

    def unused_on_one(a, b):
        first, second = F.all_reduce(a), F.all_reduce(b)
        return first + second if rank == 0 else second

    result = torch.compile(unused_on_one, **options)(
        torch.ones(1), torch.ones(1) * 100
    )
    assert result.item() == (202, 200)[rank]


def test_torch_compile_traces_forward_and_backward():
    on_ranks(2, False, compiled)


def test_a_mesh_names_a_group():
    def on_mesh(rank):
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        x = torch.tensor([rank])
        return [F.all_reduce(x, group=g).item() for g in (mesh["a"], (mesh, 1))]

    expected = [[2, 1], [4, 1], [2, 5], [4, 5]]
    assert costep.spawn(on_mesh, 4, threads=True) == expected


def test_bad_arguments_are_named():
    x = torch.ones(3)
    with pytest.raises(costep.UsageError, match="init_process_group"):
        F.all_reduce(x)

    def misuse(rank):
        for call, message in [
            (lambda: F.all_reduce(x, "mean"), "sum, avg"),
            (lambda: F.all_reduce(x, loss="shared"), "replicated"),
            (lambda: F.reduce_scatter_single(x), "divide evenly"),
            (lambda: F.all_to_all_single(x, None, [1, 1]), "add up to 3"),
            (lambda: F.broadcast(x, 2), "ranks 0 to 1"),
        ]:
            with pytest.raises(costep.UsageError, match=message):
                call()
        return F.all_reduce(x).tolist()

    assert costep.spawn(misuse, 2, threads=True) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("backend", ["costep", "gloo"])
def test_an_error_in_backward_keeps_its_type(backend):
    def mismatched(rank):
        x = torch.ones(3, requires_grad=True)
        group = dist.new_group(backend=backend)
        results = F.all_reduce(x, group=group), F.all_gather_single(x, 0, group)
        with pytest.raises(costep.CommError, match="the ranks disagree"):
            results[rank].sum().backward()

    costep.spawn(mismatched, 2, threads=True)


def test_the_experts_example_trains():
    result = run("python", "examples/experts.py")
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert float(rows[-1][3]) < float(rows[0][3]) / 10
    assert all(row[-1] == "0" for row in rows), "the last rank gets no tokens"

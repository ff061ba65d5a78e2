"""Seeded random combinations of the options, against one process."""

import contextlib
import functools
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import costep
from tests.optim.rules import BY_NAME, RULES, Rule
from tests.parallel.support import Net, assert_weights, loss_of, share

STEPS = 4
HOOKS = {
    torch.bfloat16: default_hooks.bf16_compress_hook,
    torch.float16: default_hooks.fp16_compress_hook,
}


@dataclass
class Case:
    seed: int
    placement: str
    rule: Rule
    table_rule: Rule | None  # of a sparse table, under a second optimizer
    model: dict
    wrapper: dict
    hook: object
    micro_batches: int
    no_sync: bool
    max_grad_norm: float | None
    scales: bool
    skipped: int | None
    set_to_none: bool

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        placement = pick(
            ["averaged", "fused", "sharded", "in_backward", "zero"]
        )
        in_step = placement != "in_backward"
        sparse = pick([False, False, True])
        hooks = [None, None, *HOOKS]
        hook = pick(
            [*hooks, "own"] if placement in ("averaged", "fused") else hooks
        )
        table_rules = [BY_NAME["SparseAdam"], BY_NAME["Adagrad"]]
        return cls(
            seed,
            placement,
            pick([rule for rule in RULES if rule.name != "SparseAdam"]),
            pick(table_rules) if sparse else None,
            {
                "sparse": sparse,
                "mixed": hook not in HOOKS and pick([False, True]),
                "reentrant": pick([None, False, True]),
            },
            {
                "bucket_cap_mb": pick([0, 0.002, 25]),
                "gradient_as_bucket_view": pick([False, True]),
                "static_graph": pick([False, True]),
                "find_unused_parameters": hook == "own" or pick([False, True]),
            },
            hook,
            micro_batches=pick([1, 1, 3]),
            no_sync=not in_step or hook in HOOKS or pick([False, True]),
            max_grad_norm=pick([None, 0.1]) if in_step else None,
            scales=in_step and hook not in HOOKS and pick([False, True]),
            skipped=pick([None, 0, 2]) if in_step else None,
            set_to_none=pick([False, True]),
        )

    def groups(self, net):
        params = [p for p in net.parameters() if p is not net.table.weight]
        if not self.table_rule:
            params.append(net.table.weight)
        return [
            {"params": params[::2]},
            {"params": params[1::2], "lr": self.rule.options["lr"] / 2},
        ]

    def loss(self, model, step, micro, rank, size):
        uses_spare = step % 2 == 1 and rank == (step + micro) % size
        return loss_of(model(share(3 * step + micro, rank, size), uses_spare))


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)


def average_in_one_process(case, net, step, size):
    """Leaves the mean of the ranks' gradients, rounded as the hook would."""
    params = [param for param in net.parameters() if param.requires_grad]
    before = [param.grad for param in params]
    by_rank = []
    for rank in range(size):
        net.zero_grad()
        for micro in range(case.micro_batches):
            case.loss(net, step, micro, rank, size).backward()
        by_rank.append([param.grad for param in params])
    for param, old, *grads in zip(params, before, *by_rank, strict=True):
        grads = [grad for grad in grads if grad is not None]
        if not grads:
            param.grad = old
        elif case.hook in HOOKS and not grads[0].is_sparse:
            total = sum(grad.to(case.hook).float() for grad in grads)
            param.grad = (total / size).to(case.hook).to(param.dtype)
        else:
            param.grad = functools.reduce(torch.add, grads) / size


def train_alone(case, size):
    net = Net(0, **case.model)
    optimizers = [case.rule.theirs(case.groups(net))]
    if case.table_rule:
        optimizers.append(case.table_rule.theirs(net.table.parameters()))
    scheduler = schedule(optimizers[0])
    for step in range(STEPS):
        average_in_one_process(case, net, step, size)
        if case.max_grad_norm:
            params = [p for group in case.groups(net) for p in group["params"]]
            torch.nn.utils.clip_grad_norm_(params, case.max_grad_norm)
        if step != case.skipped:
            for optimizer in optimizers:
                optimizer.step()
            scheduler.step()
        optimizers[0].zero_grad(
            case.set_to_none or case.placement == "in_backward"
        )
        net.table.zero_grad()
    return net


def own_hook(group, bucket):
    work = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    size = dist.get_world_size(group)
    return work.get_future().then(lambda done: done.value()[0] / size)


def place(case, model, rule, params, group, **options):
    if case.placement == "zero":
        return costep.optim.ZeroRedundancyOptimizer(
            params,
            getattr(torch.optim, rule.name),
            group,
            **rule.options | options,
        )
    optimizer = rule.ours(params, **options)
    if case.placement != "averaged":
        model.fuse_optimizer(
            optimizer,
            case.placement == "in_backward",
            case.placement == "sharded",
        )
    return optimizer


def train_together(case, rank, size, group):
    net = Net(rank, **case.model)
    model = costep.DistributedDataParallel(
        net, process_group=group, **case.wrapper
    )
    if case.hook:
        model.register_comm_hook(group, HOOKS.get(case.hook, own_hook))
    clip = {"max_grad_norm": case.max_grad_norm}
    optimizers = [
        place(case, model, case.rule, case.groups(net), group, **clip)
    ]
    if case.table_rule:
        table = net.table.parameters()
        optimizers.append(place(case, model, case.table_rule, table, group))
    scheduler = schedule(optimizers[0])
    scaler = costep.GradScaler(init_scale=64.0, enabled=case.scales)
    for step in range(STEPS):
        for micro in range(case.micro_batches):
            early = case.no_sync and micro + 1 < case.micro_batches
            with model.no_sync() if early else contextlib.nullcontext():
                loss = case.loss(model, step, micro, rank, size)
                scaler.scale(loss).backward()
        if step != case.skipped:
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        optimizers[0].zero_grad(case.set_to_none)
        for optimizer in optimizers[1:]:
            optimizer.zero_grad()
        net.table.zero_grad()
    return model


def check(seeds, backend, rank):
    size = dist.get_world_size()
    group = dist.new_group(backend=backend) if backend else None
    for seed in seeds:
        case = Case.draw(seed)
        try:
            model = train_together(case, rank, size, group)
            tolerance = 2e-4 if case.model["mixed"] else 1e-8
            assert_weights(model, train_alone(case, size), tolerance)
        except Exception as error:
            raise AssertionError(f"{case}: {error}") from error


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_threads(size):
    seeds = range(100 * size, 100 * size + 20)
    costep.spawn(functools.partial(check, seeds, None), size, threads=True)


def on_each_backend(rank):
    check(range(25), None, rank)
    check(range(25, 45), "gloo", rank)


def test_processes_and_gloo():
    costep.spawn(on_each_backend, 3)

"""Seeded random scripts give the same bits fused and unfused."""

import contextlib
import copy
import functools
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint import state_dict as torch_state

import costep
from tests.optim.rules import RULES
from tests.parallel.support import Net, loss_of, share

DENSE_RULES = [rule for rule in RULES if rule.name != "SparseAdam"]


class Script:
    """One rank's training. Each action may note tensors, and draws its choices
    from a generator that all ranks seed alike."""

    def __init__(self, seed, fused):
        self.random = random.Random(seed)
        pick = self.random.choice
        self.fused, self.notes, self.held = fused, [], []
        self.rank = dist.get_rank()
        self.net = Net(self.rank, mixed=pick([False, True]))
        self.head = nn.Linear(3, 3).to(pick([torch.double, torch.bfloat16]))
        for param in self.head.parameters():
            nn.init.normal_(param, generator=torch.Generator().manual_seed(1))
        self.wrappers = [
            costep.DistributedDataParallel(
                module,
                bucket_cap_mb=pick([0.002, 25]),
                gradient_as_bucket_view=pick([False, True]),
                check_replicas=False,  # some steps follow no_sync() alone
            )
            for module in (self.net, self.head)
        ]
        hooks = [None] * 4 + [default_hooks.bf16_compress_hook, halving_hook]
        if hook := pick(hooks):
            self.wrappers[0].register_comm_hook(None, hook)
        self.own = torch.ones(3, dtype=torch.double, requires_grad=True)
        self.params = [*self.net.parameters(), *self.head.parameters()]
        self.later = [self.net.last.weight, self.net.conv.bias]
        first = [p for p in self.params if all(p is not q for q in self.later)]
        self.clips = pick([False, True])
        options = {"master_weights": pick([False, True])}
        if self.clips:
            options["max_grad_norm"] = 0.3
        groups = [{"params": first[::2]}, {"params": first[1::2]}]
        # A gradient that differs by rank, in no wrapper.
        groups.append({"params": [self.own], "max_grad_norm": None})
        self.optimizer = pick(DENSE_RULES).ours(groups, **options)
        self.second = costep.optim.SGD([self.net.mix], 0.01, momentum=0.5)
        self.scaler = torch.amp.GradScaler("cpu", 64.0, enabled=False)
        if self.head.weight.dtype == torch.double and pick([False, True]):
            self.scaler = torch.amp.GradScaler("cpu", 64.0, growth_interval=2)
        if fused:
            self.wrappers[0].fuse_optimizer(self.second)
            for wrapper in self.wrappers:
                wrapper.fuse_optimizer(self.optimizer)

    def note(self, *values):
        self.notes.append(copy.deepcopy(values))

    def backward(self, factor=1.0):
        step = self.random.randrange(1000)
        spare = self.random.randrange(4) == self.rank
        hidden = self.wrappers[0](share(step), spare) * self.own
        output = self.wrappers[1](hidden.to(self.head.weight.dtype))
        self.scaler.scale(loss_of(output.double()) * factor).backward()

    def run(self, steps):
        between = [getattr(self, n) for n in dir(self) if n[:8] == "between_"]
        edits = [getattr(self, n) for n in dir(self) if n[:5] == "edit_"]
        for _ in range(steps):
            for _ in range(self.random.choice([0, 0, 1])):
                with self.no_sync(self.random.random() < 0.5):
                    self.backward()
            overflows = self.random.random() < 0.15
            with self.no_sync(not overflows and self.random.random() < 0.03):
                self.backward(torch.inf if overflows and not self.rank else 1)
            self.scaler.unscale_(self.optimizer)
            for edit in self.random.sample(edits, self.random.randrange(3)):
                edit()
            grads = [p.grad for p in self.params if p.grad is not None]
            finite = all(grad.isfinite().all() for grad in grads)
            if finite or self.scaler.is_enabled():
                self.scaler.step(self.optimizer)
                self.note(self.optimizer.grad_norm)
            if finite:
                self.second.step()
            self.scaler.update()
            self.own.grad = None
            for wrapper in self.wrappers:
                wrapper.zero_grad(not finite or self.random.random() < 0.7)
            for action in self.random.sample(between, self.random.randrange(3)):
                action()
            self.note([p.detach() for p in self.params], self.held)
        self.note(self.optimizer.state_dict(), self.second.state_dict())
        return self.notes

    @contextlib.contextmanager
    def no_sync(self, on):
        with contextlib.ExitStack() as stack:
            for wrapper in self.wrappers if on else []:
                stack.enter_context(wrapper.no_sync())
            yield

    def state_of_one(self):
        return self.optimizer.state.get(self.random.choice(self.params), {})

    def edit_clip_norm(self):
        self.note(nn.utils.clip_grad_norm_(self.params, 0.2))

    def edit_clip_value(self):
        nn.utils.clip_grad_value_(self.params, 0.05)

    def edit_drop(self):
        self.random.choice(self.params).grad = None

    def edit_through_data(self):
        if (grad := self.random.choice(self.params).grad) is not None:
            grad.data = (grad.data * 0.5).contiguous()

    def edit_weights(self):
        self.random.choice(self.params).data.mul_(0.9)

    def between_one_rank_saves(self):
        if self.random.randrange(3) == self.rank:
            self.note(self.optimizer.state_dict())

    def between_clear(self):
        self.optimizer.state.clear()

    def between_forget_one(self):
        self.optimizer.state.pop(self.random.choice(self.params), None)

    def between_scale_in_place(self):
        for tensor in self.state_of_one().values():
            tensor.mul_(0.5 if tensor.dim() else 1)

    def between_assign(self):
        state = self.state_of_one()
        for name, tensor in state.items():
            state[name] = tensor.abs().contiguous()

    def between_hold(self):
        state = self.state_of_one()
        self.held.append(self.random.choice([state, [*state.values()]]))

    def between_edit_held(self):
        for each in self.held:
            for tensor in each.values() if isinstance(each, dict) else each:
                tensor.mul_(0.75 if tensor.dim() else 1)

    def between_let_go(self):
        self.held.clear()

    def between_reload(self):
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def between_rate(self):
        self.optimizer.param_groups[0]["lr"] *= 0.7

    def between_add_group(self):
        if self.later:
            self.optimizer.add_param_group({"params": [self.later.pop()]})

    def between_move_a_weight(self):
        param = self.random.choice(self.params)
        param.data = param.data.clone(memory_format=torch.contiguous_format)

    def between_fuse_again(self):
        wrapper = self.random.choice(self.wrappers)
        if self.fused:
            wrapper.unfuse_optimizer(self.optimizer)
            wrapper.fuse_optimizer(self.optimizer)


def halving_hook(state, bucket):
    bucket.buffer().div_(2)
    return default_hooks.allreduce_hook(state, bucket)


def assert_same(ours, theirs, what=""):
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda m: what + m
    )


def compare(seeds, rank):
    for seed in seeds:
        fused, plain = (Script(seed, on).run(10) for on in (True, False))
        assert_same(fused, plain, f"seed {seed}: ")


@pytest.mark.parametrize("size", [2, 3])
def test_on_threads(size):
    seeds = range(100 * size, 100 * size + 20)
    costep.spawn(functools.partial(compare, seeds), size, threads=True)


def on_two_hosts(rank):
    compare(range(6), rank)
    os.environ["COSTEP_HOST"] = f"host{rank // 2}"
    dist.group.WORLD = dist.new_group()
    compare(range(6, 12), rank)


def test_on_processes_of_one_host_and_of_two():
    costep.spawn(on_two_hosts, 3)


def resume_through_pytorch(fused, rank):
    model = costep.DistributedDataParallel(Net(rank))
    optimizer = costep.optim.AdamW(model.parameters(), 0.01)
    if fused:
        model.fuse_optimizer(optimizer)
    for step in range(3):
        saved = copy.deepcopy(torch_state.get_state_dict(model, optimizer))
        torch_state.set_state_dict(
            model,
            optimizer,
            model_state_dict=saved[0],
            optim_state_dict=saved[1],
        )
        loss_of(model(share(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), optimizer.state_dict()


def test_pytorchs_get_state_dict():
    runs = (functools.partial(resume_through_pytorch, on) for on in (1, 0))
    assert_same(*(costep.spawn(run, 2, threads=True) for run in runs))

"""Replicas stay alike, or else every rank raises."""

import copy
import random
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import costep
from costep import CommError, DistributedDataParallel, UsageError, checkpoint
from tests.parallel.support import (
    Net,
    assert_replicas_identical,
    assert_weights,
    batch,
    loss_of,
    on_threads,
    share,
    train,
    trained_alone,
    wrapped,
)

kinds = pytest.mark.parametrize("kind", [torch.optim.AdamW, costep.optim.AdamW])


def unfused(kind, **options):
    model = DistributedDataParallel(Net(0), bucket_cap_mb=0.002, **options)
    return model, kind(model.parameters(), lr=0.01)


def saliency(model, optimizer):
    loss_of(model.module(batch(99).requires_grad_())).backward()
    optimizer.zero_grad()


def run_out_of_memory(model, optimizer):
    def fail(module, inputs, output):
        output.register_hook(lambda _: 1 / 0)

    with model.module.first.register_forward_hook(fail):
        loss = loss_of(model(share(50)))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    optimizer.zero_grad()


def evaluate_a_copy(model, optimizer):
    copy.deepcopy(model)(batch(0))


def swap_weights_and_back(model, optimizer):
    kept = copy.deepcopy(model.module.state_dict())
    model.module.load_state_dict({k: v + 1 for k, v in kept.items()})
    with torch.no_grad():
        model(batch(0))
    model.module.load_state_dict(kept)


@pytest.mark.parametrize("mode", ["averaged", "fused"])
@pytest.mark.parametrize(
    "aside", [saliency, evaluate_a_copy, swap_weights_and_back]
)
@on_threads(2)
def test_what_one_rank_may_do_alone(rank, mode, aside):
    model, optimizer = wrapped(mode)
    for step in range(4):
        train(model, optimizer, [step])
        if rank == 0:
            aside(model, optimizer)
    assert_weights(model, trained_alone(range(4))[0])


@on_threads(2)
def test_a_copy_whose_output_is_an_object(rank):
    class Boxed(Net):
        def forward(self, x):
            box = SimpleNamespace(logits=super().forward(x))
            box.itself = box
            return box

    model = copy.deepcopy(DistributedDataParallel(Boxed(0)))
    if rank == 0:
        model(batch(0))
    dist.barrier()
    loss_of(model(share(0)).logits).backward()
    alone = Net(0)
    loss_of(alone(batch(0))).backward()
    torch.testing.assert_close(model.module.mix.grad, alone.mix.grad)


@kinds
@on_threads(2)
def test_training_through_the_bare_module_is_averaged(rank, kind):
    model, optimizer = unfused(kind)
    train(model, optimizer, range(2))
    train(model.module, optimizer, range(2, 5))
    assert_weights(model, trained_alone(range(5))[0])


@on_threads(2)
def test_pytorchs_state_dict_on_one_rank_is_no_step(rank):
    model, optimizer = unfused(torch.optim.SGD)
    train(model, optimizer, range(2))
    if rank == 0:
        get_optimizer_state_dict(model.module, optimizer)
    train(model, optimizer, range(2, 4))
    assert_weights(model, trained_alone(range(4), torch.optim.SGD)[0])


@kinds
@on_threads(2)
def test_a_rank_that_skips_a_pass(rank, kind):
    model, optimizer = unfused(kind)
    train(model, optimizer, range(2))
    if rank == 1:
        (
            model(share(2)).detach().sum() + torch.ones((), requires_grad=True)
        ).backward()
        optimizer.step()
    with pytest.raises(CommError, match="not in the same backward pass"):
        train(model, optimizer, [3])


@pytest.mark.parametrize("mode", ["averaged", "fused", "sharded"])
@on_threads(2)
def test_all_ranks_skip_a_batch_whose_pass_failed(rank, backend, mode):
    model, optimizer = wrapped(mode)
    for step in range(3):
        run_out_of_memory(model, optimizer)
        train(model, optimizer, [step])
    assert_weights(model, trained_alone(range(3))[0])


@kinds
@on_threads(3)
def test_one_element_that_differs_is_found_within_200_steps(rank, kind):
    model = DistributedDataParallel(nn.Linear(6, 100).double())
    optimizer = kind(model.parameters())
    if rank == 2:
        model.module.bias.data[-1] += 1e-9
    with pytest.raises(UsageError, match=r"replicas differ: '.*' on rank 2"):
        # With a linear loss the difference does not spread.
        for step in range(200):
            model(share(step)).sum().backward()
            optimizer.step()


@kinds
@on_threads(2)
def test_gradients_that_were_never_averaged(rank, kind):
    model = DistributedDataParallel(nn.Linear(6, 3).double())
    params = list(model.parameters())
    optimizer = kind(params)
    with pytest.raises(UsageError, match="replicas differ: 'weight'"):
        for step in range(200):
            grads = torch.autograd.grad(loss_of(model(share(step))), params)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            optimizer.step()


@on_threads(2)
def test_replicas_may_part_on_purpose(rank):
    model, optimizer = unfused(torch.optim.SGD, check_replicas=False)
    optimizer.param_groups[0]["lr"] *= 1 + rank
    train(model, optimizer, range(10))
    gains = [None, None]
    dist.all_gather_object(gains, model.module.gain.item())
    assert gains[0] != gains[1]


@pytest.mark.parametrize("mode", ["fused", "sharded"])
@on_threads(2)
def test_a_sharded_step_does_not_mix_two_models(rank, mode):
    model, optimizer = wrapped(mode)
    train(model, optimizer, range(2))
    if rank == 0:
        state = model.state_dict()
        model.load_state_dict({k: v + 1 for k, v in state.items()})
    with pytest.raises(UsageError, match="replicas differ"):
        train(model, optimizer, [2])


@on_threads(2)
def test_save_refuses_replicas_that_differ(rank, tmp_path):
    model, _ = wrapped("averaged")
    checkpoint.save({"model": model}, tmp_path)
    model.module.mix.data[3, 4] += rank
    with pytest.raises(UsageError, match=r"replicas differ: '.*mix'"):
        checkpoint.save({"model": model}, tmp_path)


@kinds
@on_threads(2)
def test_save_refuses_between_micro_batches(rank, kind, tmp_path):
    model, optimizer = unfused(kind)
    state = {"model": model, "optimizer": optimizer}
    train(model, optimizer, range(1))
    with model.no_sync():
        loss_of(model(share(1))).backward()
    with pytest.raises(UsageError, match="gradients that no step has used"):
        checkpoint.save(state, tmp_path)
    loss_of(model(share(2))).backward()
    optimizer.step()
    checkpoint.save(state, tmp_path)


@kinds
@pytest.mark.parametrize("wrap", [DistributedDataParallel, lambda net: net])
@on_threads(1)
def test_save_tells_accumulated_gradients_from_leftovers(
    rank, kind, wrap, tmp_path
):
    model = wrap(Net(0))
    optimizer = kind(model.parameters())
    state = {"model": model, "optimizer": optimizer}
    for step in range(3):
        loss_of(model(batch(step))).backward()
    optimizer.step()
    loss_of(
        model(batch(3))
    ).backward()  # as a generator's loss does to a critic
    checkpoint.save(state, tmp_path)
    optimizer.zero_grad()
    loss_of(model(batch(4))).backward()
    if kind is costep.optim.AdamW or wrap is DistributedDataParallel:
        with pytest.raises(UsageError, match="no step has used"):
            checkpoint.save(state, tmp_path)


@on_threads(2)
def test_a_load_makes_parted_replicas_good(rank, tmp_path):
    model, optimizer = unfused(torch.optim.AdamW)
    state = {"model": model, "optimizer": optimizer}
    train(model, optimizer, range(1))
    checkpoint.save(state, tmp_path)
    for param in model.parameters():
        param.data += rank
    train(model, optimizer, [1])
    checkpoint.load(state, tmp_path)
    train(model, optimizer, range(1, 4))
    assert_weights(model, trained_alone(range(4))[0])


@on_threads(2)
def test_a_perturbation_that_the_step_undoes(rank):
    class Restoring(torch.optim.Optimizer):
        def step(self):
            for param, old in zip(params, kept, strict=True):
                param.data.copy_(old - 0.1 * param.grad)

    model = DistributedDataParallel(nn.Linear(6, 3).double())
    params = list(model.parameters())
    optimizer = Restoring(params, {})
    for step in range(10):
        kept = [param.detach().clone() for param in params]
        for param in params:
            param.data += 0.01 * rank
        train(model, optimizer, [step])
    assert_replicas_identical(model)


@on_threads(2)
def test_steps_that_cease_to_be_seen(rank):
    model = DistributedDataParallel(nn.Linear(6, 3).double())
    train(model, torch.optim.SGD(model.parameters()), range(1))
    with pytest.raises(UsageError, match="replicas differ"):
        for step in range(200):
            loss_of(model(share(step))).backward()
            for param in model.parameters():
                param.data -= 0.01 * (1 + rank) * param.grad


@on_threads(2)
def test_gradients_of_the_bare_module_that_are_used_too_early(rank):
    model, optimizer = unfused(torch.optim.SGD)
    train(model, optimizer, range(1))
    loss_of(model.module(share(1))).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    with pytest.raises(UsageError, match="call the wrapper itself"):
        optimizer.step()
    with pytest.raises(UsageError, match="call the wrapper itself"):
        for step in range(10):
            loss_of(model.module(share(step))).backward()
            with torch.no_grad():
                model.module.mix -= 0.01 * model.module.mix.grad


@pytest.mark.parametrize("fuses", [False, True])
@on_threads(2)
def test_parameters_that_are_unfrozen_or_replaced(rank, fuses):
    def run(wrap, data):
        net = Net(0)
        net.first.requires_grad_(False)
        model = wrap(net)
        optimizer = costep.optim.AdamW(model.parameters(), lr=0.01)
        if fuses and model is not net:
            model.fuse_optimizer(optimizer)
        train(model, optimizer, range(2), data)
        net.requires_grad_()
        train(model, optimizer, range(2, 4), data)
        net.last = copy.deepcopy(net.last)
        optimizer.add_param_group({"params": net.last.parameters()})
        train(model, optimizer, range(4, 6), data)
        return model

    assert_weights(run(DistributedDataParallel, share), run(lambda x: x, batch))


@on_threads(2)
def test_a_hook_and_then_a_change_of_dtype(rank):
    model = DistributedDataParallel(nn.Linear(6, 1))
    for param in model.parameters():
        param.register_hook(lambda grad: 2 * grad)
    model.double()(share(0)).mean().backward()
    torch.testing.assert_close(
        model.module.weight.grad[0], 2 * batch(0).mean(0)
    )


def skip_the_pass(model, optimizer):
    optimizer.step()


def run_one_pass_more(model, optimizer):
    loss_of(model(share(60))).backward()
    optimizer.zero_grad()


def change_the_weights(model, optimizer):
    with torch.no_grad():
        model.module.mix.add_(0.1)


def change_the_rate(model, optimizer):
    optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize("seed", range(16))
def test_any_script_trains_as_one_process_or_raises_everywhere(seed, tmp_path):
    draw = random.Random(seed)
    mode = draw.choice(["averaged", "fused"])
    legal = [saliency, evaluate_a_copy, swap_weights_and_back]
    asides = [(draw.choice(legal), [draw.randrange(2)]) for _ in range(4)]
    asides[draw.randrange(4)] = run_out_of_memory, [0, 1]
    illegal = [skip_the_pass, run_one_pass_more, run_out_of_memory]
    illegal += [change_the_weights, change_the_rate]
    if seed % 2:
        asides[draw.randrange(4)] = draw.choice(illegal), [draw.randrange(2)]
    raised = []

    def run(rank):
        model, optimizer = wrapped(mode)
        try:
            for step, (aside, ranks) in enumerate(asides):
                train(model, optimizer, [step])
                if rank in ranks:
                    aside(model, optimizer)
            train(model, optimizer, [4, 5])
            checkpoint.save({"model": model}, tmp_path)
        except (CommError, UsageError):
            raised.append(rank)
        else:
            assert_weights(model, trained_alone(range(6))[0])

    costep.spawn(run, 2, threads=True, timeout=timedelta(seconds=5))
    assert sorted(raised) in ([[], [0, 1]] if seed % 2 else [[]])

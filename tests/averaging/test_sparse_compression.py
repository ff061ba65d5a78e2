"""DiLoCo that sends the largest few values of each chunk."""

import math

import pytest
import torch

from costep.averaging import DiLoCoAverager
from tests.averaging.support import alike, assert_same, on_ranks

CHUNK = 4096


def change(round, rank, length):
    generator = torch.Generator().manual_seed(100 * round + rank)
    return torch.randn(
        length, generator=generator, dtype=torch.float64, device="cpu"
    )


def sparsified(values, kept):
    """What a peer makes of `values`, one number at a time."""
    result = torch.zeros_like(values)
    for start in range(0, len(values), CHUNK):
        chunk = values[start : start + CHUNK].tolist()
        chunk += [0.0] * (CHUNK - len(chunk))
        largest = sorted(range(CHUNK), key=lambda i: -abs(chunk[i]))[:kept]
        mean = sum(abs(chunk[i]) for i in largest) / kept
        mean = mean if chunk[largest[-1]] else 0
        for is_large in (False, True):
            members = [i for i in largest if (abs(chunk[i]) > mean) == is_large]
            level = sum(abs(chunk[i]) for i in members) / max(len(members), 1)
            level = torch.tensor(level, device="cpu").bfloat16().item()
            for i in members:
                if start + i < len(values):
                    result[start + i] = math.copysign(level, chunk[i])
    return result


def exchange(changes, **options):
    """The weights, from zero, after an exchange for each of the changes."""
    weight = torch.zeros(len(changes[0]), dtype=torch.float64).requires_grad_()
    averager = DiLoCoAverager(1, compression="sparse", **options)
    averager.average_parameters([weight])
    for each in changes:
        weight.detach().add_(each.to(weight.device))
        averager.average_parameters([weight])
    return weight.detach().cpu()


@pytest.mark.parametrize("kept", [1, 100, 128, 3000, CHUNK])
@pytest.mark.usefixtures("device")
def test_it_matches_a_simulation(kept):
    size, length, decay = 3, 2 * CHUNK + 500, 0.9
    changes = [[change(i, r, length) for i in range(4)] for r in range(size)]
    expected = torch.zeros(length, dtype=torch.float64, device="cpu")
    for own in changes:
        error = torch.zeros_like(expected)
        for each in own:
            error = decay * error + each
            sent = sparsified(error, kept)
            error -= sent
            expected += 2 * sent / size

    options = {"density": kept / CHUNK, "error_decay": decay}
    actual = on_ranks(size, lambda rank: exchange(changes[rank], **options))
    assert alike(actual)
    assert_same(actual[0], expected)


def test_weights_that_do_not_change_stay_as_they_are():
    moved = torch.zeros(CHUNK + 9, dtype=torch.float64)
    moved[[3, 77, 900]] = torch.tensor([0.5, -1e-4, 2]).double()
    result = on_ranks(2, lambda _: exchange([moved]))[0]
    assert_same(result.sign(), moved.sign())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_change_that_is_not_finite_reaches_every_rank(bad):
    def work(rank):
        own = change(0, rank, CHUNK)
        own[5] = bad if rank == 1 else 0
        return exchange([own])[5].isfinite().item()

    assert on_ranks(2, work) == [False, False]


@pytest.mark.parametrize(
    "options",
    [{"density": 0}, {"density": 3}, {"error_decay": math.nan}],
)
def test_bad_options_are_named(options):
    def work(rank):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            DiLoCoAverager(2, compression="sparse", **options)

    on_ranks(1, work)

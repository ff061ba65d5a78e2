"""The outer optimizer, streaming and compression."""

import copy
import io

import pytest
import torch
import torch.distributed as dist

import costep
from costep.averaging import DiLoCoAverager, PeriodicModelAverager
from costep.optim import PostLocalSGDOptimizer
from tests.averaging.support import (
    alike,
    assert_identical,
    assert_same,
    loss_at,
    make_model,
    on_ranks,
    steps_alike,
    train,
    weights,
)

PLAIN = {"outer_class": torch.optim.SGD, "outer_options": {"lr": 1}}
NESTEROV = torch.optim.SGD, {"lr": 0.7, "momentum": 0.9, "nesterov": True}


def run_under(averager, dtype=torch.float64):
    model = make_model(dtype)
    inner = costep.optim.AdamW(model.parameters(), lr=0.02)
    return model, PostLocalSGDOptimizer(inner, averager)


def simulate(size, steps, outer, period, warmup, turns, delay=0, keep=0):
    """DiLoCo in one process. `turns` lists parameters by step in the period."""
    models = [make_model() for _ in range(size)]
    inners = [torch.optim.AdamW(m.parameters(), lr=0.02) for m in models]
    replicas = list(zip(*(m.parameters() for m in models), strict=True))
    shared = [torch.zeros_like(copies[0]) for copies in replicas]
    outers = [outer[0]([weight], **outer[1]) for weight in shared]
    arrivals, history = {}, []
    for step in range(steps):
        for rank, inner in enumerate(inners):
            inner.zero_grad()
            loss_at(models[rank], step, rank).backward()
            inner.step()
        for i, copies in enumerate(replicas):
            own = [param.detach() for param in copies]
            if step == warmup:
                shared[i].copy_(sum(own) / size)
                for weight in own:
                    weight.copy_(shared[i])
            elif step > warmup and i in turns.get((step - warmup) % period, ()):
                changes = [shared[i] - weight for weight in own]
                arrivals[step + delay, i] = sum(changes) / size
            if (step, i) in arrivals:
                shared[i].grad = arrivals[step, i]
                outers[i].step()
                for weight in own:
                    weight.copy_(keep * weight + (1 - keep) * shared[i])
        history.append(torch.stack([weights(model) for model in models]))
    return list(torch.stack(history, dim=1))


@pytest.mark.parametrize(
    "outer",
    [
        None,
        (torch.optim.SGD, {"lr": 1, "momentum": 0.5}),  # SlowMo
        (torch.optim.AdamW, {"lr": 0.05}),
        (torch.optim.NAdam, {"lr": 0.05}),
    ],
)
def test_it_matches_a_simulation(outer):
    options = dict(zip(PLAIN, outer or (), strict=False))

    def work(rank):
        return train(*run_under(DiLoCoAverager(4, 2, **options)), range(15))

    actual = on_ranks(3, work)
    expected = simulate(3, 15, outer or NESTEROV, 4, 2, {0: range(6)})
    # NAdam keeps a product in float32.
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-9)
    assert steps_alike(actual) == [2, 6, 10, 14]


@pytest.mark.parametrize("delay", [0, 1, 2, 5])
@pytest.mark.usefixtures("device")
def test_streaming_matches_a_simulation(delay):
    def work(rank):
        averager = DiLoCoAverager(
            6, 1, fragments=3, delay=delay, keep_local=0.25
        )
        return train(*run_under(averager), range(21))

    # The parameters have 45, 9, 81, 9, 27 and 3 elements.
    turns = {2: [0, 1], 4: [2], 0: [3, 4, 5]}
    keep = 0.25 if delay else 0
    expected = simulate(3, 21, NESTEROV, 6, 1, turns, delay, keep)
    assert_same(on_ranks(3, work), expected)


def test_an_outer_sgd_at_rate_one_is_plain_averaging():
    def work(rank):
        assert_same(
            train(*run_under(DiLoCoAverager(3, 2, **PLAIN)), range(12)),
            train(*run_under(PeriodicModelAverager(3, 2)), range(12)),
        )

    on_ranks(4, work)


@pytest.mark.parametrize("compression", [None, "int8"])
@pytest.mark.usefixtures("device")
def test_an_exchange_holds_no_rank_up_until_its_delay_ends(compression):
    def work(rank):
        run = run_under(DiLoCoAverager(4, delay=3, compression=compression))
        train(*run, range(1))
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
        train(*run, range(1, 7))  # step 4 sends, and step 7 receives
        if rank == 0:
            dist.send(torch.zeros(1), 1)
        dist.barrier()
        train(*run, range(7, 8))
        return run[1].averager.state_dict()["parameters"][0]["global"]

    assert alike(on_ranks(2, work))


def drift(rank, length=3000):
    """Of very different sizes, so that most of them round to nothing."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randn(
        length, generator=generator, dtype=torch.float64, device="cpu"
    ).to(torch.get_default_device())
    return values * torch.where(torch.arange(length) % 50 == 0, 1, 1e-3)


@pytest.mark.parametrize(
    ("compression", "bound"),
    [("bfloat16", 2**-5), ("int8", 2**-4)],
)
def test_error_feedback_loses_nothing(compression, bound):
    size, rounds = 3, 60

    def work(rank):
        weight = torch.zeros(3000, dtype=torch.float64, requires_grad=True)
        averager = DiLoCoAverager(1, compression=compression, **PLAIN)
        averager.average_parameters([weight])
        for _ in range(rounds):
            weight.detach().add_(drift(rank))
            averager.average_parameters([weight])
        (saved,) = averager.state_dict()["parameters"]
        return weight.detach(), saved["residual"]

    actual, residuals = zip(*on_ranks(size, work), strict=True)
    exact = rounds * sum(map(drift, range(size))) / size
    assert alike(actual)
    assert 0 < (actual[0] - exact).abs().max() < bound  # one round's error
    assert_same(actual[0] - sum(residuals) / size, exact)


@pytest.mark.parametrize("compression", [None, "bfloat16", "int8"])
@pytest.mark.usefixtures("device")
def test_any_parameter_takes_part(compression):
    def make(rank):
        torch.manual_seed(rank)
        with torch.device("cpu"):  # thread ranks share a GPU's generator
            values = [
                torch.randn(5, 7).t(),
                torch.randn(9).bfloat16(),
                torch.randn(4, dtype=torch.complex64),
                torch.zeros(600),
                torch.randn(()),
                torch.randn(0, 3, dtype=torch.float64),
            ]
        return [value.to(torch.get_default_device()) for value in values]

    def work(rank):
        params = [torch.zeros_like(x).requires_grad_() for x in make(rank)]
        averager = DiLoCoAverager(1, compression=compression, **PLAIN)
        with torch.inference_mode():
            averager.average_parameters(params)
        for param, value in zip(params, make(rank), strict=True):
            param.detach().copy_(value)
        averager.average_parameters([*params, params[0]])
        return params

    first, second = on_ranks(2, work)
    assert_identical(first, second)
    expected = [(a + b) / 2 for a, b in zip(make(0), make(1), strict=True)]
    tolerance = {"rtol": 0, "atol": 0.03} if compression else {}
    torch.testing.assert_close(first, expected, **tolerance)


def test_synchronize_leaves_the_next_outer_step_as_it_was():
    def work(rank):
        ends = []
        for look in (False, True):
            weight = torch.zeros(3000, dtype=torch.float64, requires_grad=True)
            averager = DiLoCoAverager(4)
            for step in range(9):
                weight.detach().add_(drift(10 * step + rank))
                averager.average_parameters([weight])
                if look:
                    averager.synchronize([weight])
            ends.append(weight)
        assert_same(*ends)

    on_ranks(2, work)


@pytest.mark.parametrize("compression", ["int8", "sparse"])
@pytest.mark.parametrize("stop", [1, 5, 6, 10])
def test_a_state_resumes_exactly_even_with_a_fragment_in_flight(
    stop, compression
):
    def start():
        options = {"fragments": 2, "delay": 3, "compression": compression}
        return run_under(DiLoCoAverager(4, 2, **options), torch.bfloat16)

    def work(rank):
        expected = train(*start(), range(17))[stop:]
        run, file = start(), io.BytesIO()
        train(*run, range(stop))
        torch.save([part.state_dict() for part in run], file)
        file.seek(0)
        resumed = start()
        for part, saved in zip(resumed, torch.load(file), strict=True):
            part.load_state_dict(saved)
        assert_identical(train(*resumed, range(stop, 17)), expected)
        assert_identical(train(*run, range(stop, 17)), expected)

    on_ranks(2, work)


@pytest.mark.usefixtures("device")
def test_a_periodic_run_continues_as_diloco():
    def work(rank):
        model, periodic = run_under(PeriodicModelAverager(3))
        train(model, periodic, range(5))
        diloco = PostLocalSGDOptimizer(periodic.optim, DiLoCoAverager(3))
        diloco.load_state_dict(periodic.state_dict())
        return train(model, diloco, range(5, 11))

    assert steps_alike(on_ranks(2, work)) == [6 - 5, 9 - 5]


def test_a_state_that_does_not_fit_is_refused():
    def work(rank):
        model, optimizer = run_under(DiLoCoAverager(2))
        train(model, optimizer, range(3))
        saved = optimizer.averager.state_dict()
        other = DiLoCoAverager(2, outer_class=costep.optim.Adam)
        with pytest.raises(ValueError, match="saved outer rule is SGD"):
            other.load_state_dict(saved)
        damaged = copy.deepcopy(saved)
        damaged["parameters"][1]["outer"]["momentum_buffer"] = torch.ones(2)
        other = DiLoCoAverager(1)
        with pytest.raises(ValueError, match="parameter 1 has shape"):
            other.load_state_dict(damaged)
        assert other.step == 0
        other.load_state_dict(saved)
        with pytest.raises(ValueError, match="averager's copy has"):
            other.average_parameters(list(model.parameters())[::-1])

    on_ranks(1, work)


@pytest.mark.parametrize("compression", [None, "int8"])
def test_a_peer_that_leaves_during_an_exchange_is_reported(compression):
    def work(rank):
        run = run_under(DiLoCoAverager(4, delay=2, compression=compression))
        train(*run, range(3))
        if rank == 0:
            with pytest.raises(costep.CommError, match="rank 1"):
                train(*run, range(3, 7))

    on_ranks(2, work)

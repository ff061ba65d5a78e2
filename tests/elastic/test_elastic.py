"""costep.elastic, and costep-run --respawn."""

import re
import sys

import pytest
import torch

import costep
from costep.elastic import Batches
from tests.elastic.scenarios import SCENARIOS
from tests.support import run


@pytest.fixture(scope="module")
def outcome():
    """One process runs them all, so that PyTorch is imported once."""
    return run(sys.executable, "-m", "tests.elastic.scenarios", timeout=280)


@pytest.mark.parametrize("name", [each.__name__ for each in SCENARIOS])
def test_scenario(outcome, name):
    assert f"passed {name}\n" in outcome.stdout, outcome.stderr


@pytest.mark.parametrize(
    "program", [["elastic"], [sys.executable, "examples/elastic.py"]]
)
def test_an_example_ends_alike_with_and_without_a_death(program):
    def loss_of(*arguments):
        launcher = ["costep-run", "-n", 3, "--respawn=1"]
        result = run(*launcher, *program, *arguments)
        assert result.returncode == 0, result.stderr
        return float(re.findall(r"loss (\S+)", result.stdout)[0]), result.stderr

    (calm, quiet), (disturbed, log) = loss_of(), loss_of("--crash")
    assert disturbed == pytest.approx(calm, rel=1e-3)
    assert quiet == ""
    assert "replacing it" in log and "has died" in log


class Group:
    def __init__(self, rank, size):
        self.rank, self.size = lambda: rank, lambda: size


@pytest.mark.parametrize("size", [1, 3, 5])
def test_shares_weigh_every_sample_alike(size):
    batches, values = Batches(23, 7, seed=4), torch.arange(23.0).square()
    orders = []
    for index in range(2 * batches.steps_per_pass):
        whole = batches.share(index).indices
        shares = [batches.share(index, Group(r, size)) for r in range(size)]
        mean = sum(values[own].mean() * weight for own, weight in shares) / size
        assert mean == pytest.approx(values[whole].mean())
        orders += whole.tolist()
    assert sorted(orders[:23]) == sorted(orders[23:]) == list(range(23))
    assert orders[:23] != orders[23:]


@pytest.mark.parametrize(
    "option", ["min_ranks", "copies", "snapshot_every", "silence", "patience"]
)
def test_a_bad_option_is_named(option):
    with pytest.raises(costep.UsageError, match=option):
        costep.elastic.run(dict, print, 1, **{option: 0})


def test_an_existing_process_group_is_refused():
    with pytest.raises(costep.UsageError, match="leave out init_process_group"):
        costep.spawn(lambda _: costep.elastic.run(dict, print, 1), 1, True)

"""Runs the C++ training test, and the examples, on real processes."""

import re
import sys
from pathlib import Path

import pytest

from tests.support import run

TEST = ["test_parallel", "--gtest_filter=Training.LaunchedRanks*"]


def assert_passes_on(size, *command, **environment):
    result = run("costep-run", "-n", size, *command, **environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("[  PASSED  ] 1 test") == size


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_processes_match_one_process(size):
    assert_passes_on(size, *TEST)


def test_over_gloo():
    assert_passes_on(3, *TEST, COSTEP_BACKEND="gloo")


def test_on_two_hosts_of_two_ranks():
    place = 'COSTEP_HOST=host$((RANK / 2)) exec "$@"'
    assert_passes_on(4, "sh", "-c", place, "sh", *TEST)


def test_the_demo_learns_the_digits(tmp_path):
    pytest.importorskip("sklearn")
    data = tmp_path / "digits.csv"
    run(sys.executable, Path(__file__).parents[2] / "tools/digits.py", data)
    result = run("costep-run", "-n", 2, "digits", data)
    assert result.returncode == 0, result.stderr
    accuracies = re.findall(r"(\d+\.\d)% +\d+$", result.stdout, re.MULTILINE)
    assert len(accuracies) >= 3
    assert min(map(float, accuracies)) >= 95


def test_the_demo_names_a_file_that_is_not_the_digits(tmp_path):
    data = tmp_path / "other.csv"
    data.write_text("1,2,3\n")
    result = run("digits", data)
    assert result.returncode == 1
    assert str(data) in result.stderr

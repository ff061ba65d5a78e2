"""The soak still runs, and each of its checks can fail."""

import sys
import textwrap

import pytest

from tests.support import run


def soak(*arguments, plant=""):
    """Runs the soak in a new process, after the code in `plant`."""
    program = "\n".join(
        [
            "import os, sys, time, torch, costep",
            "from tools.soak import __main__, fault_job, scale, training",
            "step = training.Replica.step",
            textwrap.dedent(plant),
            "sys.exit(not __main__.main())",
        ]
    )
    result = run(sys.executable, "-c", program, "--build=", *arguments)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("faults", "--seed", 2, 4, 5, 8, 9, 13, 16),
        ("elastic", "--seed", *range(6)),
        ("folders", "--seed", *range(100), 2119),
    ],
)
def test_a_few_seeds_pass(arguments):
    status, output = soak(*arguments)
    assert status == 0, output


def test_planted_faults_are_found():
    plant = """
        def bad_step(self, number, phase):
            step(self, number, phase)
            if number == 2:
                next(self.model.parameters()).data.add_(1e-3)
                os.open("litter", os.O_CREAT)
                if os.fork() == 0:
                    os.closerange(0, 1000)
                    time.sleep(60)
                    os._exit(0)
        training.Replica.step = bad_step
    """
    status, output = soak("faults", "--seed", 160, plant=plant)
    assert status == 1
    for text in (
        "FAILED faults --seed 160",
        "has wrong weights after step 2",
        "still holds {'descriptors': 1}",
        "litter is left",
        "a process is left",
    ):
        assert text in output


def test_a_planted_leak_is_found():
    plant = """
        from tools.soak import long
        long.PLACEMENTS, kept = ["fused"], []
        def leaky_step(self, number):
            step(self, number)
            kept.append(torch.ones(1000))
        training.Replica.step = leaky_step
    """
    status, output = soak("long", "--fraction", 0.002, plant=plant)
    assert status == 1
    assert "FAILED long: fused: heap grew" in output


def test_planted_quadratic_memory_is_found():
    plant = """
        def square(shape, folder):
            return lambda: torch.ones(shape.tensors, shape.tensors)
        scale.WORK = {"square": square}
    """
    status, output = soak("scale", plant=plant)
    assert status == 1
    assert "FAILED scale: square outgrows the count" in output

import functools
import os
import re
import signal

import pytest
import torch

import costep
from tests.devices import DEVICE, as_rank, faults, has_a_gpu_for_each, sim
from tests.support import NoNamespacesError, two_hosts

# Tests send Ctrl-C, which a job that a shell starts in the background ignores.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Where a device is named, only the tests that take the device run."""
    if "COSTEP_TEST_DEVICE" in os.environ:
        rest = [item for item in items if "device" not in item.fixturenames]
        config.hook.pytest_deselected(items=rest)
        items[:] = [item for item in items if "device" in item.fixturenames]


def _fail_if_skipped(report):
    """In CI only the machine is a reason to skip, and never a package."""
    if report.skipped and os.environ.get("COSTEP_CI"):
        reason = str(report.longrepr[-1])
        if not re.search("GPU|NCCL|nvcc|x86|needs root|right to mount", reason):
            report.outcome = "failed"
            report.longrepr = f"CI may not skip this: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def pytest_runtest_logreport(report):
    """A run that is cut short would never come to its summary."""
    if report.failed and "COSTEP_FAILURES_AT_ONCE" in os.environ:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as error:
        if sim and "from the 'Sparse" in str(error):
            pytest.skip("the simulated GPU has no sparse tensors")
        raise


@pytest.fixture
def device(monkeypatch):
    """COSTEP_TEST_DEVICE, as the default of the test and of its ranks."""
    if DEVICE == "cpu":
        yield DEVICE
        return
    spawn = costep.spawn

    def spawn_on_device(function, size, threads=False, **options):
        if sim and not threads:
            pytest.skip("a new process has no simulated GPU")
        if "COSTEP_TEST_NCCL" in os.environ and not has_a_gpu_for_each(size):
            pytest.skip("NCCL needs a GPU for each rank")
        function = functools.partial(as_rank, function)
        return spawn(function, size, threads, **options)

    monkeypatch.setattr(costep, "spawn", spawn_on_device)
    with torch.device(DEVICE):
        yield DEVICE
    assert faults() == []


@pytest.fixture
def hosts():
    """Two network namespaces joined by a link."""
    try:
        with two_hosts() as pair:
            yield pair
    except NoNamespacesError as error:
        pytest.skip(str(error))

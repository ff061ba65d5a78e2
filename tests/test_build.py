import os
import subprocess
import sys

import pytest
import torch

import costep
from costep._compatibility import require_torch


def report(*arguments, **variables):
    return subprocess.run(
        [sys.executable, "-m", "costep", *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def test_the_report_names_the_build():
    lines = report(COSTEP_ISA="portable").stdout.splitlines()
    fields = {line[:19].strip(): line[19:] for line in lines}
    assert fields["costep"] == costep.__version__
    assert torch.__version__.startswith(fields["built for PyTorch"] + ".")
    assert fields["instruction set"].startswith("portable (of portable")
    assert fields["back ends"].startswith("local, gloo, tiered")


def test_another_minor_version_is_refused():
    require_torch("2.14", "2.14.3+cpu")
    with pytest.raises(ImportError, match=r"2\.14, but PyTorch 2\.1\.4"):
        require_torch("2.14", "2.1.4")

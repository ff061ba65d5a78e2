"""A user's rule rounds each product, whatever the user's compiler flags."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.support import run

SOURCE = """
#include "costep/detail/kernels/targets.h"

struct Update {
  float lr, decay;

  template <class V>
  void operator()(V& param, V grad, V* /*state*/) const {
    param = param * (1 - lr * decay) - lr * grad;
  }
};

void step(costep::kernels::Isa isa, Update rule, costep::kernels::Span span) {
  costep::kernels::with_target(isa, [&](auto target) {
    update_span<float, float, 1>(target, rule, span, nullptr, 1.0F);
  });
}

extern "C" float own(float a, float b, float c) { return a * b + c; }
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
def test_only_the_users_other_code_is_contracted(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs GCC")
    (source := tmp_path / "rule.cpp").write_text(SOURCE)
    roots = Path(__file__).parents[2], Path(torch.__file__).parent, sys.prefix
    flags = ["-std=gnu++20", "-O2", "-mfma", "-ffp-contract=fast", "-S", "-o-"]
    result = run("g++", *flags, *(f"-I{r}/include" for r in roots), source)
    assert result.returncode == 0, result.stderr
    bodies = re.findall(
        r"^(\w[\w.]*):$(.*?)\.cfi_endproc", result.stdout, re.M | re.S
    )
    loops = [body for name, body in bodies if "update_span" in name]
    assert len(loops) == 3
    assert all("vmulps" in body for body in loops)
    fused = [
        name for name, body in bodies if re.search(r"vfn?m(add|sub)", body)
    ]
    assert fused == ["own"]

"""`python -m costep` describes this build, for a bug report or for CMake."""

import argparse
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from costep import _build, _optim, rpc

_PACKAGE = Path(__file__).resolve().parent


def _report() -> dict[str, str]:
    backends = ["local"]
    if dist.is_gloo_available():
        backends += ["gloo", "tiered"]
    if dist.is_nccl_available():
        backends.append("nccl")
    runnable = ", ".join(_optim.instruction_sets())
    return {
        "costep": _build.VERSION,
        "built for PyTorch": _build.TORCH_MINOR,
        "running PyTorch": torch.__version__,
        "instruction set": f"{_optim.instruction_set()} (of {runnable})",
        "back ends": ", ".join(backends),
        "RPC": "ZeroMQ" if rpc.is_available() else "not built: needs ZeroMQ",
        "GPU kernels": _build.GPU_KERNELS or "not built: need nvcc",
        "installed in": str(_PACKAGE),
    }


def _main() -> None:
    parser = argparse.ArgumentParser("python -m costep", description=__doc__)
    parser.add_argument(
        "--cmake-prefix",
        action="store_true",
        help="print the folder to add to CMAKE_PREFIX_PATH",
    )
    if not parser.parse_args().cmake_prefix:
        for name, value in _report().items():
            print(f"{name:19}{value}")
    elif (_PACKAGE / "lib" / "cmake").is_dir():
        print(_PACKAGE)
    else:
        sys.exit("a development build has no CMake package; install costep")


if __name__ == "__main__":
    _main()

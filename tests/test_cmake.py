"""What a CMake project gets from costep. Nothing is compiled but CMake's own
probes: LibTorch and the library are empty files in the right places."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import run

ROOT = Path(__file__).parent.parent
FIND = "find_package(costep REQUIRED)"
FETCH = f"""include(FetchContent)
FetchContent_Declare(costep SOURCE_DIR "{ROOT}")
FetchContent_MakeAvailable(costep)"""

pytestmark = pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")


def libtorch(prefix, minor=14):
    """Returns the Torch_DIR of a CUDA build."""
    version = {"MAJOR": 2, "MINOR": minor, "PATCH": 0}
    files = {
        "include/torch/headeronly/version.h": "".join(
            f"#define TORCH_VERSION_{k} {v}\n" for k, v in version.items()
        ),
        "include/torch/csrc/api/include/torch/torch.h": "",
        "include/ATen/core/Tensor.h": "",
        "share/cmake/Torch/TorchConfig.cmake": "",
    }
    for name in ("torch_cpu", "c10", "torch_cuda", "c10_cuda"):
        files[f"lib/lib{name}.so"] = ""
    for name, text in files.items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text)
    return prefix / "share/cmake/Torch"


def configure(folder, lines, *options):
    (folder / "train.cpp").touch()
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.25)
        project(train LANGUAGES CXX)
        {lines}
        add_executable(train train.cpp)
        target_link_libraries(train PRIVATE costep::costep LibTorch::CUDA)
    """)
    options += ("-GNinja", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
    return run(
        "cmake", "-S", folder, "-B", folder / "out", *options, CXXFLAGS=""
    )


def command_of(folder, lines, *options):
    """How the project's own file is compiled."""
    result = configure(folder, lines, *options)
    assert result.returncode == 0, result.stderr
    units = json.loads((folder / "out/compile_commands.json").read_text())
    return next(u["command"] for u in units if u["file"].endswith("/train.cpp"))


def assert_own_flags(command):
    flags = [word for word in command.split() if word.startswith("-")]
    allowed = ("-I", "-isystem", "-std=", "-o", "-c")
    assert [flag for flag in flags if not flag.startswith(allowed)] == []


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Fetches costep, and installs it as if only the library had been built."""
    folder = tmp_path_factory.mktemp("fetching")
    torch = f"-DTorch_DIR={libtorch(folder / 'first')}"
    assert_own_flags(command_of(folder, FETCH, torch, "-DCMAKE_SKIP_RPATH=ON"))
    (folder / "out/_deps/costep-build/libcostep.so").touch()
    prefix = folder / "prefix"
    result = run("cmake", "--install", folder / "out", "--prefix", prefix)
    assert result.returncode == 0, result.stderr
    return prefix


def test_a_program_for_gpus_builds_the_kernels(installed):
    ninja = ["ninja", "-C", installed.with_name("out"), "-t"]
    if "costep_cuda" not in run(*ninja, "targets", "all").stdout:
        pytest.skip("needs nvcc")
    assert "libcostep_cuda.so" in run(*ninja, "commands", "train").stdout


def test_a_project_keeps_its_flags_and_chooses_libtorch(installed, tmp_path):
    package = f"-Dcostep_ROOT={installed}"
    alone = "-DCMAKE_FIND_USE_CMAKE_ENVIRONMENT_PATH=OFF"
    command = command_of(tmp_path, FIND, package, alone)
    assert_own_flags(command)
    assert f"{installed.parent}/first/include" in command

    # Each run finds the cache of the one before.
    libtorch(second := tmp_path / "second")
    lines = f'find_package(Torch PATHS "{second}" NO_DEFAULT_PATH)\n{FIND}'
    assert f"{second}/include" in command_of(tmp_path, lines)

    torch = f"-DTorch_DIR={libtorch(tmp_path / 'third')}"
    assert f"{tmp_path}/third/include" in command_of(tmp_path, FIND, torch)

    for wrong in (libtorch(tmp_path / "older", minor=13), tmp_path / "a/b/c"):
        result = configure(tmp_path, FIND, f"-DTorch_DIR={wrong}")
        assert result.returncode != 0
        assert f"Torch_DIR is {wrong}" in " ".join(result.stderr.split())

#!/usr/bin/env bash
# Builds, tests and measures costep on a GPU machine, with no network:
#
#   tools/gpu.sh [DEVICE [PYTEST_ARGUMENT...]]
#
# It uses the python3 on PATH, which needs PyTorch, scikit-build-core, pytest and
# Hypothesis, and writes only to build/gpu. DEVICE is cuda, or cpu to rehearse.
#
# Unless that machine has nlohmann/json and xxHash, gather their headers first on
# one with a network, and copy build/headers along with the sources:
#
#   tools/gpu.sh headers
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

device=${1:-cuda}
shift || true
out="$PWD/build/gpu"

fail() { echo "gpu.sh: $*" >&2 && exit 1; }
stage() { echo "== $* (at $SECONDS s)"; }

if [ "$device" = headers ]; then
  source tools/environment.sh
  exec cmake --fresh -G Ninja -S tools/headers -B build/headers
fi
export CMAKE_PREFIX_PATH="$PWD/build/headers${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"

python3 -c 'import hypothesis, pytest, scikit_build_core, torch
print("PyTorch", torch.__version__)' || fail "a Python package is missing"
case $device in
  cpu) ;;
  cuda)
    command -v nvcc >/dev/null || fail "nvcc is not on PATH"
    python3 -c 'import torch; print(torch.cuda.get_device_name())' ||
      fail "PyTorch finds no GPU"
    ;;
  *) fail "the device is cuda or cpu, not '$device'" ;;
esac

stage build
rm -rf "$out/site"
python3 -m pip install --verbose --no-index --no-deps --no-build-isolation \
  --disable-pip-version-check --config-settings "build-dir=$out/cmake" \
  --target "$out/site" . >&2 ||
  fail "the build failed; if it tried to download, see 'tools/gpu.sh headers' in docs/cuda.md"
export PYTHONPATH="$out/site" PATH="$out/site/bin:$PATH"
[ "$device" = cpu ] || [ -e "$out/site/costep/lib/libcostep_cuda.so" ] ||
  fail "the CUDA kernels were left out; CMake's output above says why"

# A failure of either does not cost the other.
status=0
stage benchmark
timeout 150 python3 -m benchmarks gpu "$device" || status=$?
stage "tests on $device"
COSTEP_TEST_DEVICE=$device timeout "${COSTEP_TEST_SECONDS:-600}" python3 -m pytest -q \
  -p no:cacheprovider -o testpaths=tests -o faulthandler_timeout=60 "$@" || status=$?
stage "done, with status $status"
exit "$status"

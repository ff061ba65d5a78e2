#!/usr/bin/env bash
# Builds, measures and tests costep on a GPU machine, with no network:
#
#   tools/gpu.sh [DEVICE [STAGE...]]
#
#   build       the package, for this machine's GPU alone, into build/gpu
#   benchmark   benchmarks/gpu.py
#   tests       the kernels, streams, NCCL, RPC and the fused step
#   rest        the tests outside tests/gpu that take a device
#   sanitizer   the kernels' tests under compute-sanitizer
#
# By default it runs the first three, and stops after eight minutes, or after
# COSTEP_GPU_SECONDS. Each stage's output goes, as it comes, into a file under
# $OUT, or else build/gpu/results. DEVICE is cuda, or cpu to rehearse.
#
# It uses the python3 on PATH, which needs PyTorch, scikit-build-core, pytest and
# Hypothesis. Unless that machine has nlohmann/json and xxHash, gather their
# headers first on one with a network, and copy build/headers along:
#
#   tools/gpu.sh headers
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

device=${1:-cuda}
shift || true
[ $# -gt 0 ] || set -- build benchmark tests
out="$PWD/build/gpu"
results=${OUT:-$out/results}
limit=${COSTEP_GPU_SECONDS:-480}

fail() { echo "gpu.sh: $*" >&2 && exit 1; }

# Runs a command for at most $1 seconds, and not past the limit.
within() {
  local left=$((limit - SECONDS))
  [ "$left" -gt 0 ] || fail "no time is left"
  timeout --kill-after 5 $(($1 < left ? $1 : left)) "${@:2}"
}

# A test's name is printed before it runs, and its failure when it ends.
pytest=(python3 -m pytest -v -p no:cacheprovider -o faulthandler_timeout=60)
export COSTEP_TEST_DEVICE=$device COSTEP_FAILURES_AT_ONCE=1

stage_build() {
  local gpus=()
  [ "$device" = cpu ] || gpus=("-Ccmake.define.COSTEP_CUDA_ARCHITECTURES=$(
    python3 -c 'import torch; print(*torch.cuda.get_device_capability(), sep="")')")
  rm -rf "$out/site"
  within "$limit" python3 -m pip install --verbose --no-index --no-deps \
    --no-build-isolation --disable-pip-version-check "${gpus[@]}" \
    "-Cbuild-dir=$out/cmake" --target "$out/site" . ||
    fail "the build failed; if it tried to download, run 'tools/gpu.sh headers'"
  [ "$device" = cpu ] || [ -e "$out/site/costep/lib/libcostep_cuda.so" ] ||
    fail "the CUDA kernels were left out; CMake's output above says why"
}
stage_benchmark() { within 120 python3 -m benchmarks gpu "$device"; }
stage_tests() { within "$limit" "${pytest[@]}" tests/gpu tests/parallel/test_fused.py; }
stage_rest() { within "$limit" "${pytest[@]}" tests --ignore tests/gpu; }
stage_sanitizer() {
  # PyTorch's pool would hide an access past the end of a tensor.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 within "$limit" compute-sanitizer \
    --error-exitcode 1 "${pytest[@]}" tests/gpu/test_kernels.py
}

if [ "$device" = headers ]; then
  source tools/environment.sh
  exec cmake --fresh -G Ninja -S tools/headers -B build/headers
fi
for stage; do
  declare -F "stage_$stage" >/dev/null || fail "there is no stage '$stage'"
done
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

export CMAKE_PREFIX_PATH="$PWD/build/headers${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}"
export PYTHONPATH="$out/site" PATH="$out/site/bin:$PATH" PYTHONUNBUFFERED=1
mkdir -p "$results"
status=0
for stage; do
  [ "$stage" = build ] || [ -e "$out/site/costep" ] || fail "run the stage 'build' first"
  echo "== $stage (at $SECONDS s)"
  "stage_$stage" 2>&1 | tee "$results/$stage.txt" || status=$?
  # Any other failure does not cost the later stages.
  [ "$stage" != build ] || [ "$status" = 0 ] || break
done
echo "== done at $SECONDS s, with status $status"
exit "$status"

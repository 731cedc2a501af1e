#!/usr/bin/env bash
# What a machine without a GPU can check of the build against PyTorch's CUDA wheel. `./run --cuda test` calls it.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CUDA_VISIBLE_DEVICES=

# expect STATUS PATTERN CMD...
expect() {
  local wanted=$1 pattern=$2 status=0
  shift 2
  timeout 300 "$@" >"$scratch/output" 2>&1 || status=$?
  if ((status != wanted)) || ! grep --quiet --extended-regexp "$pattern" "$scratch/output"; then
    cat "$scratch/output"
    echo "FAILED: $* ended with $status, and should have with $wanted, saying: $pattern" && exit 1
  fi
  echo "ok: ${*:1:6}"
}

expect 0 'site-packages/torch/lib/libtorch_cuda\.so' ldd "$(command -v train_images)"
expect 0 'site-packages/nvidia/.*/libnvrtc-builtins\.so' ldd "$(command -v train_images)"
expect 0 'nccl \(CUDA 13\.0, NCCL 2\.' lockstep doctor
expect 0 'Test accuracy 0\.8[3-9]' lockstep launch -n 2 train_images --model mlp --epochs 1 --out "$scratch/run"
expect 1 'built with CUDA, but no GPU is visible' train_images --backend nccl
expect 2 'is gpu, but there is none' lockstep launch -n gpu true
expect 77 'skipped: there is no GPU' gpu_tests

# A driver for CUDA 12.4, which says only that.
echo 'extern "C" int cuDriverGetVersion(int* version) { *version = 12040; return 0; }' |
  "${CXX:-c++}" -shared -fPIC -x c++ - -o "$scratch/libcuda.so.1"
expect 1 'driver is for CUDA 12\.4' env LD_LIBRARY_PATH="$scratch" train_images --device cuda
expect 1 'CUDA 12\.4.*pass --device cpu' env LD_LIBRARY_PATH="$scratch" train_images
expect 0 'Test accuracy' env LD_LIBRARY_PATH="$scratch" \
  train_images --device cpu --model mlp --max-iters 1 --out "$scratch/old-driver"

# From a pack, as on a machine that has only PyTorch.
"$root/scripts/gpu_pack.sh" "$(dirname "$(command -v train_images)")" "$scratch/pack"
expect 0 'pack\.tar\.gz' find "$scratch/pack.tar.gz" -size -50000000c
check=(python "$scratch/pack/scripts/gpu_check.py" --logs "$scratch/logs")
expect 0 '^31 skipped$' "${check[@]}"
expect 0 '^9 passed$' "${check[@]}" --simulate 1 --stage 1
expect 0 '^6 passed, 1 skipped$' "${check[@]}" --simulate 1 --stage 2
expect 0 '^14 passed, 1 skipped$' "${check[@]}" --simulate 1 --stage 3
expect 1 'did not end within 1 s' "${check[@]}" --simulate 1 --limit 1 suite_over_nccl

#!/usr/bin/env bash
# Builds the readers' libFuzzer target with Clang and the sanitizers, and runs it for $1 seconds. See `./run fuzz`.
set -euo pipefail
cd "$(dirname "$0")/.."
work=build/fuzz
mkdir -p "$work/corpus"

toolchain=("$CONDA_PREFIX"/lib/gcc/*/[0-9]*)
sysroot=("$CONDA_PREFIX"/*/sysroot)
echo "==> Building the fuzz target" >&2
"$LOCKSTEP_LINTERS/clang" --driver-mode=g++ --no-default-config -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined \
  -fno-sanitize-recover=all --gcc-install-dir="${toolchain[0]}" --sysroot="${sysroot[0]}" -fuse-ld=mold \
  -Ibuild/default/include -isystem "$CONDA_PREFIX/include" -o "$work/readers" \
  tests/fuzz/readers.cpp core/{checkpoint_format,error,file,json,safetensors,tensor_text,text}.cpp \
  -L"$CONDA_PREFIX/lib" -Wl,-rpath,"$CONDA_PREFIX/lib" -ltorch_cpu -lc10 -lz

# A file that lies about its sizes must be refused before anything is allocated, hence the low limit.
exec "$work/readers" -max_total_time="${1:-60}" -malloc_limit_mb=64 -verbosity=0 -print_final_stats=1 \
  -artifact_prefix="$work/" "$work/corpus" tests/fixtures

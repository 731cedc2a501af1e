#!/usr/bin/env bash
# Builds the libFuzzer targets with Clang and the sanitizers, and runs each for $1 seconds. See `./run fuzz`.
set -euo pipefail
cd "$(dirname "$0")/.."
work=build/fuzz
seconds=${1:-60}

toolchain=("$CONDA_PREFIX"/lib/gcc/*/[0-9]*)
sysroot=("$CONDA_PREFIX"/*/sysroot)

# fuzz NAME SEEDS MEBIBYTES SOURCES...: no allocation may be larger than that.
fuzz() {
  local name=$1 seeds=$2 limit=$3
  shift 3
  mkdir -p "$work/$name-corpus"
  echo "==> Building the fuzz target $name" >&2
  printf '#include "%s"\n' "$@" core/{console,environment,error,file,large_tensor,tensor_text,text}.cpp formats/json.cpp \
    torch_internals/deferred_*.cpp >"$work/$name.cpp"
  "$LOCKSTEP_LINTERS/clang" --driver-mode=g++ --no-default-config -std=c++20 -O1 -gline-tables-only \
    -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS \
    --gcc-install-dir="${toolchain[0]}" --sysroot="${sysroot[0]}" -fuse-ld=mold \
    -iquote . -Ibuild/default/include -isystem "$CONDA_PREFIX/include" -o "$work/$name" \
    "tests/fuzz/$name.cpp" "$work/$name.cpp" core/log.cpp -DSPDLOG_FMT_EXTERNAL \
    -L"$CONDA_PREFIX/lib" -Wl,-rpath,"$CONDA_PREFIX/lib" -ltorch_cpu -lc10 -lz -lfmt -lyaml-cpp
  "$work/$name" -max_total_time="$seconds" -malloc_limit_mb="$limit" -verbosity=0 -print_final_stats=1 \
    -artifact_prefix="$work/" "$work/$name-corpus" "$seeds"
}

# A file that lies about its sizes must be refused before anything is allocated, hence the low limit.
fuzz readers tests/fixtures 64 core/mapping.cpp \
  formats/{checkpoint_format,mapped_weights,safetensors,weight_origin}.cpp torch_internals/tensors.cpp

fuzz job_file tests/fuzz/job_files 64 jobs/command/{job,job_file,keys,values}.cpp

# LibTorch's zip reader reserves what a record claims, and touches only what is there. So resident memory is the limit.
# It also leaks its index when it refuses a file.
ASAN_OPTIONS=allocator_may_return_null=1:max_allocation_size_mb=256:detect_leaks=0 \
  fuzz exported_model tests/fixtures/exported 1000000000 \
  core/{autocast,digest,mapping,random,tensor_tree}.cpp formats/{checkpoint_*,safetensors,state_dict,*weight*}.cpp \
  kernels/{as_written,fusions,linear_cross_entropy,narrow_product,no_kernels,row_fusion}.cpp models/recompute.cpp \
  torch_internals/{saved_tensor_hooks,surroundings,tensors,thread_state,vmap,zip_reader}.cpp \
  models/{exported,rewrites}/*.cpp

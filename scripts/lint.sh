#!/usr/bin/env bash
# Runs every linter, and fails if any does. `./run lint` sets up what it needs.
set -euo pipefail
cd "$(dirname "$0")/.."

# Only the CUDA build can compile this source, and the default one checks all else.
cuda_source=./distributed/gpu/cuda.cpp
[[ ${1:-} == cuda ]] && exec python scripts/tidy.py build/cuda "$cuda_source"

mapfile -t folders < <(find . -mindepth 1 -maxdepth 1 -type d ! -name build ! -name runs ! -name '.*')
list() { find "${folders[@]}" -type f -name "$1" | sort; }
mapfile -t cpp < <(list '*.cpp' && list '*.h' && echo lockstep.h)
mapfile -t shell < <(list '*.sh')

failed=()
check() {
  echo "==> $1" >&2
  "${@:2}" || failed+=("$1")
}

check clang-format "$LOCKSTEP_LINTERS/clang-format" --dry-run --Werror "${cpp[@]}"
check shellcheck "$LOCKSTEP_LINTERS/shellcheck" --external-sources run .ci/run "${shell[@]}"
check "ruff format" "$LOCKSTEP_LINTERS/ruff" format --check --quiet "${folders[@]}"
check "ruff check" "$LOCKSTEP_LINTERS/ruff" check --quiet "${folders[@]}"
check actionlint "$LOCKSTEP_LINTERS/actionlint" -shellcheck "$LOCKSTEP_LINTERS/shellcheck" .github/workflows/*.yml
check compose "$LOCKSTEP_LINTERS/docker-compose" --file docker/compose.yaml config --quiet
check layers python scripts/check_layers.py
check docs python scripts/check_docs.py
check mypy python -m mypy benchmarks examples packaging python scripts
mapfile -t compiled < <(list '*.cpp' | grep --invert-match --line-regexp --fixed-strings "$cuda_source")
check clang-tidy python scripts/tidy.py build/default "${compiled[@]}"

if ((${#failed[@]})); then
  echo "Failed: ${failed[*]}" >&2
  exit 1
fi
echo "All linters passed."

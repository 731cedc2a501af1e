# shellcheck shell=bash
# Environments from conda-forge. They need no root.

: "${cache:?source environment.sh in place of this file}" "${root:?}"

has_conda() { have micromamba || have mamba || have conda; }

# Packages' activation scripts talk even under --quiet, so the output is shown only after a failure.
quietly() {
  local output
  output=$("$@" 2>&1) || { printf '%s\n' "$output" >&2 && return 1; }
}

create_conda_environment() {
  local file=$1 prefix=$2 what=$3
  has_conda || die "micromamba, mamba or conda is needed to install $what. Install one and run this again."
  say "Installing $what from conda-forge into $prefix (first time only)"
  rm -rf "$prefix"
  if have micromamba; then
    quietly micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" --file "$file"
  elif have mamba; then
    mamba env create --yes --prefix "$prefix" --file "$file" >&2
  else
    conda env create --yes --prefix "$prefix" --file "$file" >&2
  fi
}

# conda_environment_for FILE WHAT: sets `prefix` to the installed environment that FILE describes.
conda_environment_for() {
  prefix=$cache/env-$(hash_of "$1")
  once "$prefix/.installed" create_conda_environment "$1" "$prefix" "$2"
}

# enter_conda_environment PRESET. All but `default` leave LibTorch to PyTorch's wheel.
enter_conda_environment() {
  local prefix
  if [[ $1 == default ]]; then
    conda_environment_for "$root/environment.yml" "LibTorch, Open MPI and a compiler (about 600 MB)"
  else
    conda_environment_for "$root/scripts/wheel-environment.yml" "Open MPI and a compiler"
  fi
  export LOCKSTEP_ENVIRONMENT=$prefix CONDA_PREFIX=$prefix CXX=$prefix/bin/g++
  PATH+=:$prefix/$(uname -m)-conda-linux-gnu/bin # For a system without ar and strip.
}

add_linters() {
  local prefix
  [[ -n ${CONDA_PREFIX:-} ]] || die "the linters and the fuzzer come from conda-forge, and need its compiler." \
    "Install micromamba, mamba or conda, and leave LOCKSTEP_DEPENDENCIES unset."
  conda_environment_for "$root/.ci/linters.yml" "the linters"
  export LOCKSTEP_LINTERS=$prefix/bin LOCKSTEP_TIDY_CACHE=$cache/tidy MYPY_CACHE_DIR=$cache/mypy
}

# shellcheck shell=bash
# Installs and enters the conda-forge environments. They live in the user's cache, named by the hash of their
# description, so clones share them and an edit makes a new one.

: "${root:?set root to the checkout before sourcing this file}"
cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 2; }
hash_of() { sha256sum <"$1" | cut -c1-12; }

# once STAMP CMD...: runs CMD unless it has succeeded before. A second caller waits for the first.
once() {
  local stamp=$1
  shift
  [[ -e $stamp ]] && return
  mkdir -p "$cache"
  (
    flock 9
    [[ -e $stamp ]] || { "$@" && touch "$stamp"; }
  ) 9>"$cache/lock"
}

create_environment() {
  local file=$1 prefix=$2
  say "Installing $3 from conda-forge into $prefix (first time only)"
  rm -rf "$prefix"
  if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --root-prefix "$cache/mamba" --prefix "$prefix" --file "$file" >&2
  elif command -v mamba >/dev/null; then
    mamba env create --yes --prefix "$prefix" --file "$file" >&2
  elif command -v conda >/dev/null; then
    conda env create --yes --prefix "$prefix" --file "$file" >&2
  else
    die "micromamba, mamba or conda is needed to install the dependencies. Install one and run this again."
  fi
}

# environment_for FILE WHAT: sets `prefix` to the installed environment that FILE describes.
environment_for() {
  prefix=$cache/env-$(hash_of "$1")
  once "$prefix/.installed" create_environment "$1" "$prefix" "$2"
}

# The same tools and libraries, with the official PyTorch wheel in place of conda-forge's LibTorch.
cuda_environment() {
  local requirements=$root/scripts/cuda-requirements.txt
  local file
  file=$cache/environment-cuda-$(hash_of "$root/environment.yml").yml
  once "$file.written" write_without_torch "$file"
  environment_for "$file" "Open MPI and a compiler"
  once "$prefix/.requirements-$(hash_of "$requirements")" install_wheel "$requirements"
}

write_without_torch() { grep --invert-match --extended-regexp '^ *- (lib|py)torch=' "$root/environment.yml" >"$1"; }

install_wheel() {
  say "Installing PyTorch with CUDA (about 3 GB, first time only)"
  "$prefix/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore --requirement "$1" >&2
}

# enter_environment PRESET
enter_environment() {
  local prefix
  if [[ $1 == cuda ]]; then
    cuda_environment
  else
    environment_for "$root/environment.yml" "LibTorch, Open MPI and a compiler (about 600 MB)"
  fi
  export CONDA_PREFIX=$prefix PATH=$prefix/bin:$PATH CXX=$prefix/bin/g++ PYTHONNOUSERSITE=1
  # Relative paths in the hash let every clone share the cache.
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1
}

add_linters() {
  local prefix
  environment_for "$root/.ci/linters.yml" "the linters"
  export LOCKSTEP_LINTERS=$prefix/bin LOCKSTEP_TIDY_CACHE=$cache/tidy
}

install_python_references() {
  local file=$root/tests/requirements.txt
  once "$CONDA_PREFIX/.requirements-$(hash_of "$file")" \
    python -m pip install --quiet --root-user-action=ignore --requirement "$file"
}

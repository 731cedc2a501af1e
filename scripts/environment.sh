# shellcheck shell=bash
# Installs and enters the environment that has the compiler, the libraries and Python. Environments live in the user's
# cache, named by the hash of their description, so clones share them and an edit makes a new one.

: "${root:?set root to the checkout before sourcing this file}"
cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}
wheel_requirements=$root/scripts/wheel-requirements.txt

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2 && exit 2; }
have() { command -v "$1" >/dev/null; }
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

# shellcheck source=scripts/conda.sh
source "$root/scripts/conda.sh"
# shellcheck source=scripts/debian.sh
source "$root/scripts/debian.sh"

# install_requirements FILE WHAT: installs Python packages into the environment.
install_requirements() { once "$LOCKSTEP_ENVIRONMENT/.requirements-$(hash_of "$1")" pip_install "$@"; }

pip_install() {
  say "Installing $2 from PyPI (first time only)"
  "$LOCKSTEP_ENVIRONMENT/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore --requirement "$1" >&2
}

# enter_environment PRESET: exports LOCKSTEP_ENVIRONMENT as its folder, and sets `cmake_settings` to suit it.
# shellcheck disable=SC2034
enter_environment() {
  local source=${LOCKSTEP_DEPENDENCIES:-}
  if [[ -z $source ]]; then
    if has_conda; then source=conda; else source=system; fi
  fi
  case $source in
    conda) enter_conda_environment "$1" ;;
    system) enter_system_environment ;;
    *) die "LOCKSTEP_DEPENDENCIES is '$source', but has to be conda or system" ;;
  esac
  export PATH=$LOCKSTEP_ENVIRONMENT/bin:$PATH PYTHONNOUSERSITE=1
  # Packages are installed without bytecode. Unless Python may keep it, every import compiles them again.
  unset PYTHONDONTWRITEBYTECODE
  # Relative paths in the hash let every clone share the cache.
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_DEPEND=1

  cmake_settings=()
  if [[ $1 != default || $source == system ]]; then
    install_requirements "$wheel_requirements" "PyTorch's wheel, about 3 GB,"
    cmake_settings=("-DLOCKSTEP_PYTORCH=$LOCKSTEP_ENVIRONMENT/bin/python")
  fi
}

install_python_references() { install_requirements "$root/tests/requirements.txt" "the tests' Python packages"; }

job_packages_stamp() { echo "$cache/job-packages-$(hash_of <(cat "$root"/scripts/{wheel,job}-*))"; }

# Exports LOCKSTEP_PYTHON. conda-forge has no torchvision for its PyTorch, so the packages go beside PyTorch's wheel.
install_job_packages() {
  [[ -n ${LOCKSTEP_PYTHON:-} ]] && return
  LOCKSTEP_PYTHON=$(
    set -e # A substitution does not inherit it.
    enter_environment cuda
    install_requirements "$root/scripts/job-requirements.txt" "timm, transformers and pyarrow"
    touch "$(job_packages_stamp)"
    echo "$LOCKSTEP_ENVIRONMENT/bin/python"
  )
  export LOCKSTEP_PYTHON
}

# Beside the job packages. A LOCKSTEP_PYTHON of the user's own is left as it is.
install_trl() {
  [[ -n ${LOCKSTEP_PYTHON:-} ]] && return
  install_job_packages
  LOCKSTEP_ENVIRONMENT=${LOCKSTEP_PYTHON%/bin/python} install_requirements "$root/scripts/trl-requirements.txt" TRL
}

use_job_packages_if_present() { [[ ! -e $(job_packages_stamp) ]] || install_job_packages; }

# shellcheck shell=bash
# The environment without conda: Debian's or Ubuntu's packages, and a virtual environment for PyTorch's wheel.

: "${cache:?source environment.sh in place of this file}" "${root:?}" "${wheel_requirements:?}"

# install_system_packages NAME...: installs those that are missing, having said which they are.
install_system_packages() {
  have apt-get || die "this is not Debian or Ubuntu. Install micromamba, mamba or conda, and run this again."
  local name missing=() as_root=()
  for name; do
    [[ $(dpkg-query --show --showformat '${db:Status-Status} ' "$name" 2>/dev/null) =~ (^| )installed ]] ||
      missing+=("$name")
  done
  ((${#missing[@]})) || return 0

  local install=(apt-get install --yes --no-install-recommends --no-remove "${missing[@]}")
  say "Some system packages are missing. Installing them is the only step that needs root:"
  printf '    apt-get update && %s\n' "${install[*]}" >&2
  if ((EUID != 0)); then
    { have sudo && sudo true; } || die "have root run that command, and run this again." \
      "With micromamba, mamba or conda, nothing needs root."
    as_root=(sudo)
  fi
  # One unreachable source fails the update, though the packages may well come from another.
  "${as_root[@]}" apt-get update -qq >&2 || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" -qq -o Dpkg::Use-Pty=0 >/dev/null ||
    die "apt-get could not install the packages. Mend what it reports above, or install micromamba, mamba or conda."
}

# Refuses an older system before anything is installed on it.
require_recent_system() {
  have dpkg-query || return 0
  local libc
  libc=$(getconf GNU_LIBC_VERSION)
  dpkg --compare-versions "${libc#* }" ge 2.36 || die "this system's compiler, CMake and Python are too old." \
    "Use Debian 12, Ubuntu 24.04 or later, or install micromamba, mamba or conda."
}

create_virtual_environment() { rm -rf "$1" && /usr/bin/python3 -m venv "$1"; }

enter_system_environment() {
  local packages
  mapfile -t packages <"$root/scripts/debian-packages.txt"
  require_recent_system
  install_system_packages "${packages[@]}"
  LOCKSTEP_ENVIRONMENT=$cache/venv-$(hash_of <(realpath /usr/bin/python3 && cat "$wheel_requirements"))
  once "$LOCKSTEP_ENVIRONMENT/.installed" create_virtual_environment "$LOCKSTEP_ENVIRONMENT"
  export LOCKSTEP_ENVIRONMENT
  unset CONDA_PREFIX
}

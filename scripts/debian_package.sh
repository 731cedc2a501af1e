# shellcheck shell=bash

# unpack_debian_package NAME: downloads it without root, and unpacks it as ./package.
unpack_debian_package() {
  command -v apt-get >/dev/null && command -v dpkg-deb >/dev/null || return
  if ! apt-get download -qq "$1" 2>/dev/null; then
    # A fresh machine has no package lists, and only root may update the system's.
    local private=(-qq -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD/apt")
    mkdir -p lists/partial apt
    apt-get "${private[@]}" update 2>/dev/null && apt-get "${private[@]}" download "$1" 2>/dev/null || return
  fi
  dpkg-deb --extract "$1"_*.deb package
}

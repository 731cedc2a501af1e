#!/usr/bin/env bash
# run.sh PRESET [PATTERN]: builds that preset's image on a fresh Debian, and runs its tests as a container engine would:
# without root or a network, and with 64 MB of /dev/shm. It needs no engine and no registry. See `./run test container`.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
# shellcheck source=scripts/environment.sh
source "$root/scripts/environment.sh"

((EUID == 0)) || die "debootstrap needs root. Run this with sudo, or use Docker as in docs/building.md."
install_system_packages buildah debootstrap debian-archive-keyring iproute2

scratch=$(mktemp -d /var/tmp/lockstep-container.XXXXXX)
trap 'rm -rf --one-file-system "$scratch"' EXIT
chmod a+x "$scratch"
export BUILDAH_ISOLATION=chroot TMPDIR=$scratch
# With a store of its own, buildah picks overlays where they work, and otherwise copies.
buildah=(buildah --root "$scratch/storage" --runroot "$scratch/state")

# The base trusts the certificates that this machine has added, and downloads models as this machine does.
make_base() {
  local container name settings=(--env SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt)
  debootstrap --variant=minbase bookworm "$scratch/debian" >/dev/null
  [[ ! -d /usr/local/share/ca-certificates ]] || cp -rL /usr/local/share/ca-certificates "$scratch/debian/usr/local/share/"
  for name in "${!HF_HUB_@}"; do settings+=(--env "$name=${!name}"); done
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$scratch/debian" /
  "${buildah[@]}" config --env PATH=/usr/sbin:/usr/bin:/sbin:/bin "${settings[@]}" "$container"
  "${buildah[@]}" commit --quiet --rm "$container" lockstep-base >/dev/null
}

# Chroot isolation shows a container this machine's /dev and network, so it is given others first.
inside() {
  unshare --mount --net sh -ec 'mount -t tmpfs -o size=64m shm /dev/shm; ip link set lo up; exec "$@"' sh \
    "${buildah[@]}" run "$container" -- "$@"
}

target=cpu
[[ $1 == default ]] || target=$1
say "Making the base image"
make_base
say "Building the $target image"
"${buildah[@]}" bud --pull-never --build-arg BASE=localhost/lockstep-base --file "$root/docker/Dockerfile" \
  --target "$target" --tag "lockstep-$target" "$root"
container=$("${buildah[@]}" from --pull-never "localhost/lockstep-$target")

[[ $(inside id -u) == [1-9]* ]] || die "the image runs as root"
[[ $(inside df --output=size --block-size=1M /dev/shm) =~ \ 64$ ]] || die "/dev/shm is not of 64 MB"
if [[ $target == cuda ]]; then
  inside ./run --cuda test
else
  mapfile -t default_command < <("${buildah[@]}" inspect --format '{{range .OCIv1.Config.Cmd}}{{println .}}{{end}}' \
    "$container" | grep .)
  (($# == 1)) || default_command=(./run test "${@:2}")
  inside "${default_command[@]}"
fi

# shellcheck shell=bash
# Finds or fetches Fashion-MNIST (Zalando Research, MIT licence) and exports its folder as FASHION_MNIST_DIR.

: "${cache:?source environment.sh first}"

download_from_debian() {
  unpack_debian_package dataset-fashion-mnist && mv package/usr/share/datasets/fashion-mnist/*.gz files/
}

download_from_publisher() {
  local name
  for name in {train,t10k}-{images-idx3,labels-idx1}-ubyte.gz; do
    curl --fail --silent --show-error --location --max-time 600 --output "files/$name" \
      "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion/$name" || return
  done
}

fetch_fashion_mnist() (
  say "Fetching Fashion-MNIST (30 MB) into $1"
  scratch=$(mktemp -d "$cache/download.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" && mkdir files || return
  { download_from_debian || download_from_publisher; } ||
    die "could not fetch Fashion-MNIST. Put its four IDX files in a folder, and set FASHION_MNIST_DIR to it."
  for file in files/*.gz; do gzip --test "$file" || die "the download of ${file#files/} is damaged. Run this again."; done
  rm -rf "$1" && mv files "$1"
)

use_fashion_mnist_if_present() {
  [[ -n ${FASHION_MNIST_DIR:-} ]] && return
  local folder
  for folder in /usr/share/datasets/fashion-mnist "$cache/fashion-mnist"; do
    [[ -f $folder/train-images-idx3-ubyte.gz ]] && export FASHION_MNIST_DIR=$folder && return
  done
  return 1
}

find_fashion_mnist() {
  use_fashion_mnist_if_present && return
  once "$cache/fashion-mnist/train-images-idx3-ubyte.gz" fetch_fashion_mnist "$cache/fashion-mnist"
  use_fashion_mnist_if_present
}

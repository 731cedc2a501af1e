# shellcheck shell=bash
# What `./run finetune` and the tests of images need: timm and torchvision, and public pictures.

: "${cache:?source environment.sh first}" "${root:?}"

# Exports VISION_PYTHON. conda-forge has no torchvision for its PyTorch, so they go beside PyTorch's wheel.
install_vision_packages() {
  VISION_PYTHON=$(
    set -e # A substitution does not inherit it.
    enter_environment cuda
    install_requirements "$root/scripts/vision-requirements.txt" "timm and torchvision"
    echo "$LOCKSTEP_ENVIRONMENT/bin/python"
  )
  export VISION_PYTHON
}

fetch_clip_art() (
  say "Fetching the Open Clip Art Library's pictures (public domain, 120 MB) into $1"
  scratch=$(mktemp -d "$cache/download.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  unpack_debian_package openclipart-png ||
    die "could not fetch Debian's openclipart-png. Set CLIP_ART_DIR to its folder png/, or name a folder of your own"
  rm -rf "$1" && mv package/usr/share/openclipart/png "$1"
)

# Exports CLIP_ART_DIR: 6,900 PNG files in 22 folders, as untidy as real ones.
find_clip_art() {
  [[ -n ${CLIP_ART_DIR:-} ]] && return
  export CLIP_ART_DIR=$cache/clip-art
  once "$CLIP_ART_DIR/.fetched" fetch_clip_art "$CLIP_ART_DIR"
}

# link_sample_pictures FOLDER: about 150 files from each of six classes, leaving out the huge ones.
link_sample_pictures() {
  local class files place
  for class in animals computer food people recreation transportation; do
    mkdir -p "$1/$class"
    mapfile -t files < <(find "$(realpath "$CLIP_ART_DIR")/$class" -type f -name '*.png' -size -100k | LC_ALL=C sort)
    for ((place = 0; place < 150; ++place)); do
      ln -sf "${files[place * ${#files[@]} / 150]}" "$1/$class/$place.png"
    done
  done
}

# shellcheck shell=bash
# Public pictures and texts, for `./run finetune` and the benchmarks.

: "${cache:?source environment.sh first}"

# fetch_samples PACKAGE FOLDER VARIABLE WHAT: copies a Debian package's FOLDER to the place that VARIABLE names.
fetch_samples() (
  say "Fetching $4 into ${!3}"
  scratch=$(mktemp -d "$cache/download.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch" || exit
  unpack_debian_package "$1" || die "could not fetch Debian's $1. Set $3 to a copy of its folder /$2"
  rm -rf "${!3}" && mv "package/$2" "${!3}"
)

# Exports CLIP_ART_DIR: 6,900 PNG files in 22 folders, as untidy as real ones.
find_clip_art() {
  [[ -n ${CLIP_ART_DIR:-} ]] && return
  export CLIP_ART_DIR=$cache/clip-art
  once "$CLIP_ART_DIR/.fetched" fetch_samples openclipart-png usr/share/openclipart/png CLIP_ART_DIR \
    "the Open Clip Art Library's pictures (public domain, 120 MB)"
}

# Exports FORTUNES_DIR: short texts, in a file for each subject.
find_fortunes() {
  [[ -n ${FORTUNES_DIR:-} ]] && return
  export FORTUNES_DIR=$cache/fortunes
  once "$FORTUNES_DIR/.fetched" fetch_samples fortunes usr/share/games/fortunes FORTUNES_DIR "Debian's fortunes (1 MB)"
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

# shellcheck shell=bash
# Installs the trackers' own packages, against which the tests check Lockstep's loggers. Their dependencies conflict, so
# each has an environment of its own. LOCKSTEP_TRACKERS is exported as the folder of those.

: "${cache:?source environment.sh first}" "${root:?}"

create_tracker_environments() {
  local folder=$1 file name
  say "Installing the experiment trackers' packages from PyPI into $folder (first time only, 1.2 GB)"
  rm -rf "$folder"
  python -m pip install --quiet --root-user-action=ignore --target "$folder/installer" uv==0.13.15 || return
  # Visdom has no wheel, and its build needs a module that later setuptools dropped.
  echo "setuptools==80.9.0" >"$folder/build-constraints.txt"
  local uv=("$folder/installer/bin/uv" --quiet --no-config --no-python-downloads --cache-dir "$folder/downloads")
  for file in "$root"/tests/loggers/requirements/*.txt; do
    name=$(basename "$file" .txt)
    "${uv[@]}" venv --python "$LOCKSTEP_ENVIRONMENT/bin/python" "$folder/$name" &&
      "${uv[@]}" pip install --python "$folder/$name/bin/python" --no-deps --requirement "$file" \
        --build-constraint "$folder/build-constraints.txt" || return
  done
  rm -rf "$folder/downloads" "$folder/installer"
}

install_trackers() {
  local hash
  hash=$(hash_of <(echo "$LOCKSTEP_ENVIRONMENT" && cat "$root"/tests/loggers/requirements/*.txt))
  export LOCKSTEP_TRACKERS=$cache/trackers-$hash
  once "$LOCKSTEP_TRACKERS/.installed" create_tracker_environments "$LOCKSTEP_TRACKERS"
}

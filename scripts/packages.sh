# shellcheck shell=bash
# Builds the packages of packaging/ into build/dist.

: "${cache:?source environment.sh first}" "${root:?}"

build_wheel() {
  install_requirements "$root/packaging/wheel/requirements.txt" "the tools that build wheels"
  say "Building the wheel"
  # Python would otherwise set LC_CTYPE, which ccache counts as a difference.
  (cd "$root" && PYTHONCOERCECLOCALE=0 python packaging/wheel/make_wheel.py build/dist)
}

build_conda_package() {
  local prefix
  conda_environment_for "$root/packaging/conda/tools.yml" rattler-build
  say "Building the conda package"
  rm -rf "$root/build/dist/conda"
  # Without an id, the build's folders keep their names, so the compiler's cache serves it again.
  CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)} \
    "$prefix/bin/rattler-build" build --recipe "$root/packaging/conda" --channel conda-forge --no-build-id \
    --output-dir "$root/build/dist/conda"
}

# test_package wheel|conda [PYTEST_ARGS]
test_package() {
  if [[ $1 == wheel ]]; then build_wheel; else build_conda_package; fi
  install_job_packages
  cd "$root" || exit
  exec python -m pytest "tests/packaging/test_$1.py" "${@:2}"
}

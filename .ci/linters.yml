# The linters, kept apart so that training does not wait for them. `./run lint` installs them.
name: lockstep-linters
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-tools=22.1.0
  - clang=22.1.0
  - shellcheck=0.11.0
  - ruff=0.16.9
  - actionlint=1.7.12
  - docker-compose=5.5.1

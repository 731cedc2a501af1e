# What builds the conda package. `./run conda` installs it.
name: lockstep-conda-tools
channels:
  - conda-forge
  - nodefaults
dependencies:
  - rattler-build=0.63.0

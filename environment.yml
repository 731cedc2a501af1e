# Everything needed to build, run and test Lockstep. `./run` installs it for you.
name: lockstep
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Libraries
  - libtorch=2.14.1=cpu_mkl*
  - openmpi=5.0.11
  - spdlog=1.17.0
  - cli11=2.7.2
  - nlohmann_json=3.12.0
  - libhwy=1.4.0
  - zlib=1.3.2
  - libcurl=8.23.0
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - libwebp-base=1.6.0
  - libarchive=3.8.9
  - zstd=1.5.7
  - openssl=3.6.5
  - yaml-cpp=0.8.0
  # Build tools
  - cxx-compiler=2.0.0
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - mold=2.40.4
  # Tests and benchmarks, where Python is the independent reference
  - gtest=1.18.0
  - python=3.13
  - pytorch=2.14.1=cpu_mkl*
  - numpy=2.5.4

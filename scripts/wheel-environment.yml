# The tools and libraries for building against PyTorch's wheel: for `./run --cuda` and `./run wheel`.
name: lockstep-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Lockstep's wheel runs on the system's libstdc++, so all the C++ in it comes from GCC 12, as on Debian 12.
  - gxx=12.4.0
  - conda-gcc-specs=12.4.0
  - sysroot_linux-64=2.34
  - spdlog=1.13.0
  - yaml-cpp=0.8.0=h59595ed_0
  - libcurl=8.21.0=hcf29cc6_1 # Later builds bring ICU, which needs a later libstdc++.
  # Other libraries
  - openmpi=5.0.11
  - cli11=2.7.2
  - nlohmann_json=3.12.0
  - libhwy=1.4.0
  - zlib=1.3.2
  - libjpeg-turbo=3.2.0
  - libpng=1.6.59
  - libwebp-base=1.6.0
  - libarchive=3.8.9
  - zstd=1.5.7
  - openssl=3.6.5
  - gtest=1.18.0
  # Build tools
  - cmake=4.4.3
  - ninja=1.13.2
  - ccache=4.14
  - mold=2.40.4
  - python=3.13
  - pip

# Lockstep for the CPU, with Open MPI. `./run conda` builds it.
package:
  name: lockstep-torch
  version: 0.2.0

source:
  path: ../..

build:
  number: 0
  script:
    env:
      CCACHE_DIR: ${{ env.get("CCACHE_DIR", default="") }}
      CMAKE_BUILD_PARALLEL_LEVEL: ${{ env.get("CMAKE_BUILD_PARALLEL_LEVEL", default="2") }}
    content:
      - >-
        cmake -S . -B build -G Ninja $CMAKE_ARGS -DCMAKE_INSTALL_PREFIX="$PREFIX" -DCMAKE_PREFIX_PATH="$PREFIX"
        -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
        -DLOCKSTEP_WITH_CUDA=OFF -DLOCKSTEP_BUILD_TESTS=OFF -DLOCKSTEP_BUILD_EXAMPLES=OFF
      - cmake --build build
      - cmake --install build
      - realpath --relative-to "$SP_DIR" "$PREFIX/share/lockstep/python" >"$SP_DIR/lockstep.pth"

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - ccache
    - cmake
    - libgomp
    - ninja
  host:
    - cli11
    - libarchive
    - libcurl
    - libhwy
    - libjpeg-turbo
    - libpng
    - libtorch ${{ pytorch }}.* cpu_mkl*
    - libwebp-base
    - nlohmann_json
    - openmpi
    - openssl
    - python
    - spdlog
    - yaml-cpp
    - zlib
  run:
    - numpy
    - peft
    - pillow
    - pyarrow
    - python
    - pytorch ${{ pytorch }}.*
    - safetensors
    - timm >=1.0.27
    - transformers >=5.17,<6
  ignore_run_exports:
    from_package: [libhwy]  # Only its headers are used.

tests:
  - script:
      - OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 mpirun --oversubscribe -np 2 lockstep doctor --backend mpi
      - python -c "import lockstep_export, lockstep_jobs"

about:
  summary: Distributed data-parallel training on LibTorch
  license: Apache-2.0
  license_file: LICENSE

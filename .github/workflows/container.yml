name: Tests in the CPU image

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image
        env:
          # Optional, and saves several gigabytes. See docs/building.md.
          PIP_EXTRA_INDEX_URL: ${{ vars.PYTORCH_CPU_INDEX }}
        run: docker build --file docker/Dockerfile --target cpu --build-arg PIP_EXTRA_INDEX_URL --tag lockstep-cpu .
      - name: Run the tests
        run: docker run --rm --init --shm-size 64m --network none lockstep-cpu

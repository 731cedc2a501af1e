# The targets `cpu`, which is the default, and `cuda`. Build from the checkout's root. See docs/building.md.

ARG BASE=debian:12-slim

FROM ${BASE} AS system
COPY scripts/debian-packages.txt /tmp/packages.txt
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs --arg-file /tmp/packages.txt apt-get install --yes --no-install-recommends \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /tmp/packages.txt \
    && useradd --create-home --uid 10001 lockstep \
    && install --directory --owner lockstep --group lockstep /lockstep /lockstep/runs
USER 10001:10001
WORKDIR /lockstep
ENV HOME=/home/lockstep LOCKSTEP_DEPENDENCIES=system PIP_NO_CACHE_DIR=1
# Only what the set-up reads, so that editing a source does not repeat its downloads.
COPY --chown=10001:10001 run ./
COPY --chown=10001:10001 scripts/*.sh scripts/*.txt scripts/*.yml scripts/

# The wheel brings CUDA's libraries, and NVIDIA's container runtime the driver.
FROM system AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN ./run --cuda setup
COPY --chown=10001:10001 . .
RUN ./run --cuda build gpu_check
CMD ["./run", "gpu-check"]

FROM system AS cpu
# With PyTorch's index of CPU wheels, pip takes its wheel from there, without CUDA's libraries.
ARG PIP_EXTRA_INDEX_URL
COPY --chown=10001:10001 tests/requirements.txt tests/
COPY --chown=10001:10001 tests/loggers/requirements tests/loggers/requirements
RUN ./run setup
COPY --chown=10001:10001 . .
RUN ./run build
CMD ["./run", "test", "--all"]

# disagg with its built-in engine, for CPUs and NVIDIA GPUs. docs/containers.md shows how to run it.
# CUDA comes with torch's wheels, and the driver from the host, so the base needs only Debian and Python with its headers.
ARG BASE_IMAGE=python:3.11-slim-bookworm
FROM ${BASE_IMAGE}

# Triton compiles a C launcher for each kernel at run time. UCX and NCCL load the verbs libraries for RDMA.
# tini is PID 1: it forwards signals to disagg and reaps orphaned processes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers librdmacm1 tini \
    && rm -rf /var/lib/apt/lists/*

# Install the dependencies before copying the source, so that their layer stays cached when the source changes.
WORKDIR /opt/disagg
COPY pyproject.toml requirements.lock README.md ./
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --constraint requirements.lock .
COPY . .
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps . && rm -r build disagg.egg-info

RUN useradd --uid 10001 --create-home disagg && install --directory --owner disagg --group disagg /home/disagg/.cache
USER 10001
WORKDIR /home/disagg
# Some Kubernetes hosts mount the driver at /usr/local/nvidia. A volume at ~/.cache keeps weights and compiled kernels.
ENV PATH=/opt/venv/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    TRITON_CACHE_DIR=/home/disagg/.cache/triton

EXPOSE 8192
ENTRYPOINT ["tini", "--", "disagg"]
CMD ["--help"]

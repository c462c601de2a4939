# For a GPU cluster. UNBUILT: nobody has built or run this image. It runs the GPU install of docs/install.md.
#
#   docker build -t megatron-rl .
#   docker run --rm --gpus all --ipc=host megatron-rl megatron-rl doctor rollout.engine=sglang
#   docker run --rm --gpus all --ipc=host -v "$PWD:/workspace" megatron-rl /opt/megatron-rl/scripts/gpu_check.sh

# The devel image has nvcc, which SGLang needs as it starts.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates cmake g++ git ibverbs-providers iproute2 libnuma1 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megatron-rl
COPY . .
ENV PIP_NO_CACHE_DIR=1
RUN scripts/setup.sh gpu,gym
ENV PATH=/opt/megatron-rl/.venv/bin:$PATH

WORKDIR /workspace
CMD ["megatron-rl", "doctor"]

# For a GPU cluster. UNBUILT: nobody has built or run this image. It follows the steps in docs/clusters.md.
#
#   docker build -t megatron-rl .
#   docker run --rm --gpus all --ipc=host megatron-rl megatron-rl doctor rollout.engine=sglang

# The devel image has nvcc, which SGLang needs as it starts. It has no cuDNN, which would clash with torch's.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates cmake g++ git ibverbs-providers iproute2 libnuma1 ninja-build python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/megatron-rl
COPY . .
ENV PIP_NO_CACHE_DIR=1
RUN scripts/setup.sh gym,ray,sglang,tracking

ARG NVIDIA=/opt/megatron-rl/.venv/lib/python3.12/site-packages/nvidia
ENV PATH=/opt/megatron-rl/.venv/bin:$PATH \
    CUDNN_HOME=$NVIDIA/cudnn \
    LD_LIBRARY_PATH=$NVIDIA/cudnn/lib:$LD_LIBRARY_PATH
# cuBLAS comes last: whatever depends on torch puts back one that Transformer Engine cannot load.
RUN CPLUS_INCLUDE_PATH=$NVIDIA/cudnn/include:$NVIDIA/nccl/include pip install --no-build-isolation 'megatron-rl[te]' \
    && pip install --no-deps 'nvidia-cublas>=13.2'

WORKDIR /workspace
CMD ["megatron-rl", "doctor"]

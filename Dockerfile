# NVIDIA's image brings torch, Triton, Transformer Engine and Apex, and is what Megatron builds on.
# For AMD GPUs, pass --build-arg BASE_IMAGE=rocm/pytorch:TAG (docs/deployment.md).
ARG BASE_IMAGE=nvcr.io/nvidia/pytorch:26.06-py3
FROM ${BASE_IMAGE}

# The scripts use the image's Python, and make no .venv. NVIDIA's pins would override ours.
ENV PYTHON=python3 PIP_CONSTRAINT=
WORKDIR /opt/moe_plugin

# Dependencies first, so that a change to the code reuses their layer.
COPY setup.cfg ./
COPY docker docker
RUN python3 docker/install_dependencies.py

COPY . .
RUN python3 -m pip install --no-cache-dir --no-deps . && rm -rf build ./*.egg-info

WORKDIR /workspace
CMD ["moe-plugin", "doctor"]

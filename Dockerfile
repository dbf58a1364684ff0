# Untried: no container engine has built or run this file.
#
#   docker build -t inference-patches .
#   docker run --gpus all --ipc=host -p 127.0.0.1:8000:8000 -e VLLM_API_KEY \
#     -v ~/.cache:/root/.cache inference-patches serve MODEL --host 0.0.0.0

# PyTorch's wheels bring CUDA's libraries, and the NVIDIA Container Toolkit the driver's.
FROM python:3.12-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# g++ builds the extension, and stays: Triton compiles when the server starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# PyTorch's 7 GB get a layer that a change of the sources keeps.
ENV PIP_NO_CACHE_DIR=1
COPY constraints/vllm.txt /constraints.txt
RUN pip install -c /constraints.txt torch

# The doctor adds vLLM's wheel.
COPY . /source
RUN pip install -c /constraints.txt "/source[vllm]" && rm -rf /source \
    && inference-patches doctor --gpus 1x32

EXPOSE 8000
ENTRYPOINT ["inference-patches"]
CMD ["doctor"]

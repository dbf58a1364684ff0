# Untried: no container engine has built or run this file.
#
#   docker build -t inference-patches .
#   docker run --gpus all --ipc=host -p 127.0.0.1:8000:8000 -e VLLM_API_KEY \
#     -v ~/.cache:/root/.cache inference-patches serve MODEL --host 0.0.0.0

# PyTorch's wheels bring CUDA's libraries, and the NVIDIA Container Toolkit the driver's.
FROM python:3.12-slim-bookworm
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

# g++ builds the extension, and stays: Triton and Inductor compile when the server starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# vLLM's 11 GB get a layer that a change of the sources keeps.
COPY constraints/vllm-0.19.txt /constraints.txt
RUN pip install --no-cache-dir -c /constraints.txt vllm

COPY . /source
RUN pip install --no-cache-dir -c /constraints.txt "/source[vllm]" && rm -rf /source

EXPOSE 8000
ENTRYPOINT ["inference-patches"]
CMD ["doctor"]

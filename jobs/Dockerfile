# From the checkout: docker build -f jobs/Dockerfile -t YOUR_REGISTRY/packing:0.2.0 .
FROM nvidia/cuda:13.0.1-base-ubuntu24.04
ARG EFA_VERSION=1.50.0

# Triton needs a C compiler and Python's headers, KubeRay's probes wget, and the manifest's hooks pgrep.
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y gcc python3-dev python3-venv wget procps

# libfabric and the NCCL plug-in. Without them NCCL uses TCP between nodes. The kernel module is the host's.
RUN wget -qO- https://efa-installer.amazonaws.com/aws-efa-installer-${EFA_VERSION}.tar.gz | tar -xz -C /tmp \
 && cd /tmp/aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
 && rm -r /tmp/aws-efa-installer && test -e /opt/amazon/ofi-nccl/lib/libnccl-net.so
ENV LD_LIBRARY_PATH=/opt/amazon/ofi-nccl/lib:/opt/amazon/efa/lib:$LD_LIBRARY_PATH PATH=/env/bin:$PATH

# The list has flash-attn 4, which needs no CUDA toolkit.
COPY jobs /app/jobs
RUN python3 -m venv /env \
 && pip install --no-cache-dir -r /app/jobs/requirements.txt -c /app/jobs/constraints.txt 'ray[default]'
COPY pyproject.toml README.md /app/
COPY packing /app/packing
RUN pip install --no-cache-dir --no-deps /app

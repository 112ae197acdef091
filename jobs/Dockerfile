# From the checkout: docker build -f jobs/Dockerfile -t YOUR_REGISTRY/packing:0.1.0 .
# For EFA, also install AWS's libfabric and NCCL plug-in; without them NCCL uses TCP between nodes.
FROM python:3.11
RUN pip install --no-cache-dir 'ray[default]==2.61.0' torch==2.13.0 transformers==5.27.1
COPY pyproject.toml README.md /app/
COPY packing /app/packing
COPY jobs /app/jobs
RUN pip install --no-cache-dir '/app[lora]'

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# flash-attn 4 serves Hopper and newer GPUs, of compute capability 9 and up. Its compiler is large, so others go without.
NEW_GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep -E '^(9|[1-9][0-9])\.')
EXTRAS ?= $(if $(NEW_GPUS),[flash])
# PyPI's torch has CUDA. "===" keeps pip from preferring a "+cpu" build from another index on a GPU host.
TORCH ?= $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),torch===2.13.0,torch==2.13.0)
# Further versions to install with the test tools, such as the oldest that pyproject.toml allows.
PINS ?=
# Every floor of pyproject.toml, but for torch's and those of the kernels that need a GPU.
OLDEST := cloudpickle==3.0.0 fastokens==0.3.5 fsspec==2024.6.0 huggingface-hub==1.33.0 \
	jinja2==3.1.6 matplotlib==3.8.0 numpy==1.26.0 psutil==5.9.4 pyarrow==24.0.0 pydantic==2.12.0 \
	pyyaml==6.0.1 ray==2.58.0 rich==13.8.0 safetensors==0.8.0 tensorboardX==2.6.2.2 tokenizers==0.23.1 \
	transformers==5.17.0 typer==0.20.0 xxhash==3.4.1 zstandard==0.22.0 pillow==10.4.0 num2words==0.5.14 \
	peft==0.22.0 bitsandbytes==0.51.0 torchao==0.18.0
# Most models on the hub were saved by transformers 4, so the tests of exports write and read theirs with it.
TRANSFORMERS_4 := .venv-transformers4
PYTEST := $(BIN)/pytest --ignore tests/cuda -q -n 2 --dist loadfile --no-loadscope-reorder --durations=10
CUDA_VENV ?= .venv-cuda
CUDA_TORCH ?= torch===2.14.1
STANDIN := $(CUDA_VENV)/bin/python -m tests.cuda.standin
CUDA_PYTEST := $(CUDA_VENV)/bin/pytest tests/cuda -q -n 2 --maxschedchunk 1 --durations=10
SEES_A_GPU := import torch; assert torch.cuda.is_available(), "torch sees no GPU"
# Where the commands for a real GPU write their results.
OUT ?= runs

.PHONY: install demo docs lint test test-all test-cuda test-oldest
.PHONY: benchmark test-gpu benchmark-gpu job-gpu wheels-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.$(EXTRAS)' $(PINS)
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]' $(PINS)
	touch $@

$(TRANSFORMERS_4)/.installed: | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $(TRANSFORMERS_4) \
		transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

$(CUDA_VENV)/.torch:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip install --quiet '$(CUDA_TORCH)'
	touch $@

$(CUDA_VENV)/.installed: $(CUDA_VENV)/.torch pyproject.toml
	$(CUDA_VENV)/bin/pip install --quiet --editable '.[flash,float8,hybrid,images,qlora,test]'
	touch $@

demo: $(VENV)/.installed
	$(BIN)/python jobs/demo_data.py runs/demo-data/python.parquet
	$(BIN)/packing train jobs/demo.yaml

test: $(VENV)/.installed-dev $(TRANSFORMERS_4)/.installed
	$(PYTEST) -m 'not slow'

test-all: test
	$(PYTEST) -m slow

test-oldest:
	$(MAKE) test-all VENV=$(VENV)-oldest TORCH=torch==2.11.0 PINS='$(OLDEST)'

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The manual as a site, in build/docs. A broken link or anchor fails the build.
docs: $(VENV)/.installed-dev
	$(BIN)/python -m manual.reference
	$(BIN)/mkdocs build

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks $(CASES)

# The CUDA build of torch on a stand-in GPU, in an environment of its own. It needs Linux and a C compiler.
test-cuda: $(CUDA_VENV)/.installed
	$(STANDIN) $(CUDA_VENV)/bin/python -c '$(SEES_A_GPU)'
	$(STANDIN) $(CUDA_PYTEST) -m 'not no_values'
	STANDIN_NO_VALUES=1 $(STANDIN) $(CUDA_PYTEST) -m no_values -rfEP --show-capture=stdout

# For a real GPU. The next three use the host's own Python, and need no network: see docs/gpu.md.
# Compiling takes most of the tests' time, so four of them share the GPU.
test-gpu:
	$(PYTHON) -c '$(SEES_A_GPU)'
	$(PYTHON) -m pytest -q -n 4 -rsP --show-capture=stdout --confcutdir tests/cuda \
		tests/cuda/test_gpu.py tests/cuda/test_memory.py tests/cuda/test_own_loop.py

benchmark-gpu:
	$(PYTHON) -m benchmarks.gpu $(CASES) --out $(OUT)/gpu.json

job-gpu:
	$(PYTHON) -m benchmarks.offline_job run --out $(OUT)/offline-job

wheels-gpu:
	$(PYTHON) -m benchmarks.offline_job wheels

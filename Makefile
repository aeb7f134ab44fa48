PYTHON_VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed-$(PYTHON_VERSION)
CUDA_PYTHON ?= python3
CUDA_SITE := build/cuda-site
BENCHMARK_OPTIONS ?=

.PHONY: test test-unit demo lint bench cuda cuda-site

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile

test-unit: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --dist loadfile -m "not integration"

demo: $(INSTALLED)
	$(BIN)/depthcal demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(BENCHMARK_OPTIONS)

# The CUDA tests, the three commands on rendered frames, and the GPU benchmarks. This uses the host's interpreter and
# packages, plus any wheels that tools/download_gpu_wheels.py left in .whl/. It needs no network and no .venv.
cuda: export PYTHONPATH := $(CURDIR)/$(CUDA_SITE)
cuda: export HF_HUB_OFFLINE := 1
cuda: cuda-site
	$(CUDA_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(CUDA_PYTHON) -m pytest --numprocesses 8 -m cuda $$(grep -rlE 'mark\.cuda|backend_device' tests --include='test_*.py')
	$(CUDA_PYTHON) -m benchmarks --cuda $(BENCHMARK_OPTIONS)

cuda-site:
	rm -rf $(CUDA_SITE)
	mkdir -p $(CUDA_SITE)
	$(if $(wildcard .whl/*.whl),$(CUDA_PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(CUDA_SITE) .whl/*.whl)
	ln -s ../../pipeline $(CUDA_SITE)/depthcal

$(INSTALLED): pyproject.toml
	tools/create_venv.sh $(PYTHON_VERSION) $(PYTHON)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

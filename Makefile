PYTHON ?= python3
BIN := .venv/bin
NEWEST ?= .venv-newest-torch

.PHONY: demo test test-gpu test-newest-torch soak benchmark

demo: .venv/.demo
	$(BIN)/composer-ft run yamls/digits.yaml

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

test-gpu: .venv/.test
	$(BIN)/pytest -q -m gpu tests/test_gpu.py $(ARGS)

# The first two installs are the route in docs/install.md, word for word.
test-newest-torch:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -U torch torchvision torchmetrics "mosaicml-cli<0.8" "coolname<3" "importlib-metadata<9" \
	  "numpy<2.3" "packaging<25.1" "pillow<12" "psutil<8" "py-cpuinfo<10" pyyaml requests tabulate==0.9.0 tqdm \
	  click omegaconf pydantic "rich<14" ruamel.yaml safetensors xxhash
	$(NEWEST)/bin/pip install --no-deps mosaicml==0.32.1 .
	$(NEWEST)/bin/pip install -q hypothesis pytest pytest-xdist scikit-learn
	$(NEWEST)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal $(ARGS) \
	  tests/test_exactness.py tests/test_trainer.py tests/test_ranks.py tests/formats tests/cli/test_run.py \
	  tests/checkpoint/test_background.py tests/checkpoint/test_safe_load.py tests/checkpoint/test_store.py \
	  tests/checkpoint/test_takeover.py

soak: .venv/.test
	$(BIN)/python -m tests.soak $(ARGS)

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python benchmarks/goodput.py
	$(BIN)/python benchmarks/data_resume.py
	$(BIN)/python benchmarks/many_stages.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[digits]"
	touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[test]"
	touch $@ .venv/.demo

.venv/.benchmark: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[benchmark]"
	touch $@

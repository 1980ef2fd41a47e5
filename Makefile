PYTHON ?= python3
BIN := .venv/bin
# More workers than two cores have, as many tests wait for other processes.
PARALLEL := -q -n $(shell [ "$$(nproc)" -gt 2 ] && echo 4 || echo 3) --dist worksteal
# A sweep of every point takes longer than the ten minutes after which another test counts as hung.
PYTEST := $(BIN)/pytest $(PARALLEL) $(if $(FULL_SWEEP),-o faulthandler_timeout=3600)
# Or each process that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE
NEWEST ?= .venv-newest-torch
# uv takes one minute for the tests' packages, and pip six. It also applies the override in pyproject.toml.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
# What pip installs beside mosaicml-streaming, where that differs from .venv.
OLDER := transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2 datasets==5.0.1
OLDER_FOLDER := .venv/older-transformers
# Only the files with this marker are collected, as importing the others takes longer than running the marked tests.
marked = -m $(1) $(shell grep -rl --include='test_*.py' mark.$(1) tests)

.PHONY: demo docs lint test test-quick test-older-transformers test-gpu test-simulated-gpu gpu-report
.PHONY: test-newest-torch soak benchmark

demo: .venv/.demo
	$(BIN)/composer-ft run yamls/digits.yaml

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

test: lint docs
	$(PYTEST)
	$(MAKE) test-older-transformers
	$(MAKE) test-simulated-gpu

test-quick: lint
	$(PYTEST) -n auto --maxprocesses 4 $(call marked,quick)

# Only the newest huggingface_hub has the pytest plugin that it registers.
test-older-transformers: $(OLDER_FOLDER)/.installed
	PYTHONPATH=$(CURDIR)/$(OLDER_FOLDER) $(PYTEST) -n 2 -p no:huggingface_hub $(call marked,older_transformers) $(ARGS)

test-gpu: .venv/.test
	FULL_SWEEP=1 $(PYTEST) -m gpu tests/gpu $(ARGS)

test-simulated-gpu: .venv/.test
	$(BIN)/python -m tests.simulated_cuda -m pytest $(PARALLEL) -m gpu tests/gpu $(ARGS)

gpu-report: .venv/.test
	$(BIN)/python benchmarks/gpu_report.py $(ARGS)

# The first two installs are the route in docs/install.md, word for word.
test-newest-torch:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -U torch torchvision torchmetrics "mosaicml-cli<0.8" "coolname<3" "importlib-metadata<9" \
	  "numpy<2.3" "packaging<25.1" "pillow<12" "psutil<8" "py-cpuinfo<10" pyyaml requests tabulate==0.9.0 tqdm \
	  click omegaconf pydantic "rich<14" ruamel.yaml safetensors xxhash
	$(NEWEST)/bin/pip install --no-deps mosaicml==0.32.1 .
	$(NEWEST)/bin/pip install -q hypothesis pytest pytest-xdist scikit-learn
	$(NEWEST)/bin/pytest $(PARALLEL) $(ARGS) \
	  tests/end_to_end/test_exactness.py tests/end_to_end/test_ranks.py tests/test_trainer.py tests/formats \
	  tests/cli/test_run.py tests/checkpoint/test_async_writer.py tests/checkpoint/test_safe_load.py \
	  tests/storage/test_store.py tests/composer_adapter/test_import_checkpoint.py tests/resume_check \
	  tests/objects/test_hooks.py tests/objects/test_models.py tests/objects/test_optimizers.py \
	  tests/objects/test_ranks_own_state.py

soak: .venv/.test
	$(BIN)/python -m tests.soak $(ARGS)

benchmark: .venv/.benchmark
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python benchmarks/many_ranks.py
	$(BIN)/python benchmarks/invariance.py
	$(BIN)/python benchmarks/goodput.py
	$(BIN)/python benchmarks/restart.py
	$(BIN)/python benchmarks/data_resume.py
	$(BIN)/python benchmarks/many_stages.py
	$(BIN)/python benchmarks/spike_guard.py
	$(BIN)/python benchmarks/fine_tuning.py
	$(BIN)/python benchmarks/tokenising.py
	$(BIN)/python benchmarks/batch_lookup.py
	$(BIN)/python benchmarks/averaging.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[digits]"
	touch $@

.venv/.docs: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[docs]"
	touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install -q uv

.venv/.test: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e ".[test]"
	touch $@ .venv/.demo .venv/.docs

$(OLDER_FOLDER)/.installed: Makefile | .venv/.test
	$(INSTALL) --no-config --no-deps --target $(OLDER_FOLDER) $(OLDER)
	touch $@

.venv/.benchmark: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e ".[benchmark]"
	touch $@

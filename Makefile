PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test soak benchmark

demo: .venv/.demo
	$(BIN)/composer-ft run yamls/digits.yaml

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

soak: .venv/.test
	$(BIN)/python -m tests.soak $(ARGS)

benchmark: .venv/.benchmark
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

# Each target creates .venv and installs what it needs. For another torch: make train TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: train test lint bench

train: .venv/.base
	$(BIN)/python train.py $(ARGS)

test: .venv/.test
	$(BIN)/python -m pytest $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.base
	$(BIN)/python -m benchmarks.race $(ARGS)

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint .venv/.dali: .venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

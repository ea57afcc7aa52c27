# Each target creates .venv and installs what it needs. For another torch: make train TORCH=torch==2.14.1
PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
ROUNDS ?= 3000
# Processes that run tests side by side. With 0 they run in pytest's own.
WORKERS ?= 2
PYTEST := $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=loadfile

.PHONY: train test test-slow lint docs bench fuzz gpu

train: .venv/.base
	$(BIN)/python train.py $(ARGS)

test: .venv/.test
	$(PYTEST) -m 'not slow' $(ARGS)

# What `test` leaves out: the long sweeps, and most tests that start processes of their own.
test-slow: .venv/.test
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A cached page would not repeat its warnings, so every page is read again.
docs: .venv/.docs
	$(BIN)/python -m sphinx --fail-on-warning --fresh-env --quiet docs build/docs
	@echo "The manual is at build/docs/index.html"

bench: .venv/.base
	$(BIN)/python -m benchmarks.race $(ARGS)

# The CUDA tests and the training benchmark, as a report to paste. DALI's tests run too if it is in .venv.
gpu: .venv/.test
	@$(BIN)/python -m benchmarks.training --report $(ARGS)

fuzz: .venv/.test
	NUMBA_BOUNDSCHECK=1 PYTHONPATH=tests $(BIN)/python -m support.kernel_fuzzing $(ROUNDS)

.venv/.base: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.test .venv/.lint .venv/.docs .venv/.dali: .venv/.%: .venv/.base
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

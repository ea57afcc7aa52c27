# Each target creates .venv and installs what it needs. For another torch or Python, which later calls then keep:
#   make train TORCH=torch==2.14.1 PYTHON=python3.13
LAST_PYTHON := $(shell cat .venv/.python 2>/dev/null || echo python3)
# A torch that was in .venv before stays.
FIRST_TORCH := $(if $(wildcard .venv/lib/*/site-packages/torch),torch,torch==2.13.0)
LAST_TORCH := $(shell cat .venv/.torch 2>/dev/null || echo $(FIRST_TORCH))
PYTHON ?= $(LAST_PYTHON)
TORCH ?= $(LAST_TORCH)
BIN := .venv/bin
# pip shows its progress on a terminal only.
INSTALL := $(BIN)/python -m pip install $$(test -t 1 || echo --quiet --progress-bar=off)
WHICH_PYTHON := -c 'import sys; print(sys.base_prefix, sys.version)'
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

ifneq ($(PYTHON) $(TORCH),$(LAST_PYTHON) $(LAST_TORCH))
.PHONY: .venv/.base
endif

# Another name for the same Python keeps .venv. One that make did not create is used, but never replaced.
.venv/.base: pyproject.toml
	@test -x $(BIN)/python && test '$(PYTHON)' = '$(LAST_PYTHON)' \
		|| $(BIN)/python $(WHICH_PYTHON) 2>/dev/null | grep -qxF "$$($(PYTHON) $(WHICH_PYTHON))" \
		|| { test -e .venv/.made || test -z "$$(ls -A .venv 2>/dev/null)" \
			|| { echo '.venv does not run $(PYTHON), and may be one of your own. Move or remove it.' >&2; exit 1; }; \
			$(PYTHON) -c 'import ensurepip' >/dev/null && echo 'Creating .venv with $(PYTHON)' \
			&& rm -rf .venv && $(PYTHON) -m venv .venv && touch .venv/.made; }
	@$(BIN)/python -c 'import pip' >/dev/null 2>&1 || $(BIN)/python -m ensurepip >/dev/null
	@rm -f $@ && echo '$(PYTHON)' > .venv/.python && echo '$(LAST_TORCH)' > .venv/.torch
	@echo 'Installing $(TORCH) into .venv. The first time, this downloads a few GB and takes some minutes.'
	@$(INSTALL) '$(TORCH)'
	@echo '$(TORCH)' > .venv/.torch
	@echo 'Installing batchloom and its dependencies'
	@$(INSTALL) --editable .
	@touch $@

.venv/.test .venv/.lint .venv/.docs .venv/.dali: .venv/.%: .venv/.base
	@echo 'Installing the extra "$*"'
	@$(INSTALL) --editable '.[$*]'
	@touch $@

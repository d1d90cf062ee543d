# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/uv pip install -q --python $(BIN)/python
# torchft has no build for a later Python, so it has an environment of its own.
TORCHFT_PYTHON ?= python3.13
# Without its bytecode, torch takes twice as long to import, in each of the processes that the tests start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-torchft lint bench

demo: $(VENV)/.base
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/.test
ifdef ARGS
	$(BIN)/python -m pytest $(ARGS)
else
	$(BIN)/python -m pytest -m 'not alone' -n 2 --dist loadfile
	$(BIN)/python -m pytest -m alone
endif

test-torchft: $(VENV)-torchft/.test
	$(VENV)-torchft/bin/python -m pytest tests/faults/test_built_by_hand.py $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.collectives
	$(BIN)/python -m benchmarks.jobs

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q uv
	$(INSTALL) -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) -e '.[test,frameworks]'
	touch $@

$(VENV)/.bench: $(VENV)/.base
	$(INSTALL) -e '.[bench]'
	touch $@

$(VENV)-torchft/.test: $(VENV)/.base
	$(TORCHFT_PYTHON) -m venv --without-pip $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python -e '.[torchft]' pytest
	touch $@

# Each target sets up its own virtual environment.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

PEER = $(VENV)-libauc

.PHONY: demo test test-slow lint accelerator accuracy bench defaults harm marking normalization libauc test-libauc

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "not slow"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

accelerator accuracy defaults harm marking normalization: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.$@

bench: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.scaling

libauc: $(PEER)/.ready
	$(PEER)/bin/python -m benchmarks.ranking

test-libauc: $(PEER)/.ready
	$(PEER)/bin/python -m pytest tests/test_libauc.py

$(VENV)/pyvenv.cfg $(PEER)/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(@D)

# LibAUC's losses need only torch, so its other dependencies are left out.
$(PEER)/.ready: pyproject.toml $(PEER)/pyvenv.cfg
	$(PEER)/bin/python -m pip install --quiet --editable ".[test]" scikit-learn torch tqdm
	$(PEER)/bin/python -m pip install --quiet --no-deps libauc==2.0.1
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# Each target sets up its own virtual environment.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

PEER = $(VENV)-libauc
BENCHMARKS = accelerator accuracy adaptation defaults fine_tuning harm marking normalization segmentation

.PHONY: demo test test-slow test-download test-libauc lint bench libauc $(BENCHMARKS)

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m "not slow and not download"

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BENCHMARKS): $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.$@

bench: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.tables
	$(BIN)/python -m benchmarks.scaling

libauc: $(PEER)/.ready
	$(PEER)/bin/python -m benchmarks.ranking

test-libauc: $(PEER)/.ready
	$(PEER)/bin/python -m pytest tests/test_libauc.py

test-download: $(PEER)/.ready
	$(PEER)/bin/python -m pytest -m download tests/test_pretrained.py

$(VENV)/pyvenv.cfg $(PEER)/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear $(@D)

# The peers that need torch. LibAUC's losses need no more, so its other dependencies are left out.
$(PEER)/.ready: pyproject.toml $(PEER)/pyvenv.cfg
	$(PEER)/bin/python -m pip install --quiet --editable ".[pretrained,test]" scikit-learn timm torch
	$(PEER)/bin/python -m pip install --quiet --no-deps libauc==2.0.1
	touch $@

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

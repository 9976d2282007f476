PYTHON ?= python3
# `make test TORCH=2.11` runs on that version of torch, in an environment of its own.
TORCH ?=
VENV ?= .venv$(if $(TORCH),-torch-$(TORCH))
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint $(VENV)/constraints.txt

.PHONY: demo test test-gpu test-oldest test-trainers lint bench

demo: $(VENV)/.demo
	PATH="$(abspath $(BIN)):$$PATH" bash scripts/demo.sh runs/demo

# These tests fork their ranks, which CUDA does not allow, so they must not see a GPU.
test: $(VENV)/.dev
	CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest -n 2 --dist worksteal

# `make test-gpu INSTALL=no` runs in the environment of $(PYTHON) as it is, with no network.
ifeq ($(INSTALL),no)
test-gpu:
	$(PYTHON) tools/gpu_suite.py
else
test-gpu: $(VENV)/.dev
	$(BIN)/python tools/gpu_suite.py
endif

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# torchtitan 0.4 needs a newer torch than the others, so it has an environment of its own.
TITAN_TESTS := tests/trainers/test_torchtitan_0_4.py
test-trainers: $(VENV)/.trainers .venv-torchtitan/.installed
	CUDA_VISIBLE_DEVICES= PYTHONPATH="$(abspath $(VENV)/trainers)" \
		$(BIN)/python -m pytest tests/trainers --ignore $(TITAN_TESTS)
	CUDA_VISIBLE_DEVICES= .venv-torchtitan/bin/python -m pytest $(TITAN_TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

bench: $(VENV)/.bench
	$(BIN)/python tools/benchmark.py --out runs/bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/constraints.txt: $(CONSTRAINTS) | $(BIN)/python
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)/)' $< > $@

$(VENV)/.demo $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/constraints.txt
	$(PIP) --editable '.[$*]'
	touch $@

# The tests need one file of timm, and not the torchvision build that it would bring along.
$(VENV)/.dev: pyproject.toml $(VENV)/constraints.txt
	$(PIP) --editable '.[dev]'
	$(PIP) --no-deps timm
	touch $@

# Their pins clash with each other's and with those of `make test`, so they get a folder apart.
$(VENV)/.trainers: tests/trainers/requirements.txt $(VENV)/.dev
	$(PIP) --no-deps --upgrade --target $(VENV)/trainers --requirement $<
	touch $@

.venv-torchtitan/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . torch==2.15.0 torchtitan==0.4.0 pytest
	touch $@

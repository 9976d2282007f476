PYTHON ?= python3
# `make test TORCH=2.9.1` runs on that version of torch, in an environment of its own.
TORCH ?=
# The torchao in constraints.txt cannot be imported beside an older torch.
TORCHAO_FOR_2.8.0 := 0.13.0
TORCHAO_FOR_2.9.1 := 0.14.1
TORCHAO_FOR_2.10.0 := 0.16.0
TORCHAO ?= $(TORCHAO_FOR_$(TORCH))
VENV ?= .venv$(if $(TORCH),-torch-$(TORCH))
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint $(VENV)/constraints.txt

.PHONY: demo docs test test-gpu test-oldest test-transformers-4 test-trainers lint bench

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
	$(MAKE) test test-transformers-4 VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

# The tests that use a model library and no trainer, on each of two releases of transformers 4.
# Run this through `make test-oldest`, since the requirements fit its torch.
LIBRARY_TESTS := tests/export tests/weights tests/core/model tests/core/teacher tests/cli \
	--ignore tests/cli/test_check.py --ignore tests/cli/test_hints.py
test-transformers-4: $(VENV)/transformers-4.49 $(VENV)/transformers-4.57
	set -e; for libraries in $(abspath $^); do \
		CUDA_VISIBLE_DEVICES= PYTHONPATH="$$libraries" \
			$(BIN)/python -m pytest -n 2 --dist worksteal $(LIBRARY_TESTS); \
	done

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

# mkdocs.yml says why the files are copied.
docs: $(VENV)/.docs
	rm -rf build/manual
	mkdir -p build/manual
	cp -r README.md CHANGELOG.md docs scripts build/manual
	$(BIN)/zensical build --strict --clean

bench: $(VENV)/.bench
	$(BIN)/python tools/benchmark.py --out runs/bench

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/constraints.txt: $(CONSTRAINTS) | $(BIN)/python
	sed '$(if $(TORCH),s/^torch==.*/torch==$(TORCH)/)' $< \
		| sed '$(if $(TORCHAO),s/^torchao==.*/torchao==$(TORCHAO)/)' > $@

$(VENV)/.demo $(VENV)/.docs $(VENV)/.bench: $(VENV)/.%: pyproject.toml $(VENV)/constraints.txt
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

$(VENV)/transformers-%: tests/transformers_4/requirements-%.txt $(VENV)/.dev
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ --requirement $<

.venv-torchtitan/.installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . torch==2.15.0 torchtitan==0.4.0 pytest
	touch $@
